
#include <algorithm>
#include <chrono>

#include "planner/base/log.h"
#include "runtime/comm/nodes.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/mpi/mpi.h"
#include "runtime/symmetric/cpu_device.h"

namespace dtplan::runtime::mpi {
namespace {

std::unique_ptr<cpu::Collectives> symmetric_collectives(World& world, int64_t buffer_bytes,
                                                        Nanoseconds timeout) {
  const int64_t bytes = symmetric::heap_bytes_for(world.size(), buffer_bytes);
  const symmetric::HostHeaps heaps{world.share_memory(bytes), bytes, nullptr};
  std::fill_n(heaps.starts[world.rank()], kernels::symmetric::reserved_bytes(world.size()), std::byte{0});
  return cpu::collectives_over(symmetric::open_on_cpu(heaps, world, timeout));
}

}  // namespace

void check_job(World& world, const Program& program) {
  if (const int ranks = program.mesh.gpu_count(); ranks != world.size()) {
    throw InputError("the mesh {} has {} ranks, and {} processes were launched; launch {} with '-n {}'",
                     to_string(program.mesh), ranks, world.size(), ranks, ranks);
  }
  uint64_t fingerprint = std::hash<std::string>()(to_string(program.mesh));
  for (const auto& [tensor, placement] : program.values) {
    const TensorType& type = program.graph().tensors[tensor].type;
    fingerprint = mix(mix(mix(fingerprint, tensor), type.bytes()), Hash{}(placement));
  }
  const std::vector<std::string> all =
      world.all_gather(world.everyone(), std::to_string(fingerprint), "the start of the run");
  if (const auto other = std::ranges::find_if(all, [&](const std::string& one) { return one != all[0]; });
      other != all.end()) {
    throw InputError("ranks 0 and {} hold different plans; write one with 'dtplan plan', and run that file",
                     other - all.begin());
  }
}

cpu::MeshRun run_as_rank(World& world, const Program& program, const std::vector<Array>& inputs,
                         uint64_t seed, const cpu::RankOptions& options) {
  check_job(world, program);
  // CPU ranks check only values, which are the same on any nodes.
  const std::string complaint = split_node_complaint(program, nodes_of_ranks(world, world.local_rank()));
  if (!complaint.empty() && world.rank() == 0) logging::warn("on GPUs this would be refused: {}", complaint);
  cpu::load_libraries(program);
  std::vector<Array> shards = cpu::scatter_inputs(program, inputs, world.rank());
  const std::unique_ptr<cpu::Collectives> collectives =
      options.symmetric ? symmetric_collectives(world, cpu::largest_message(program), options.timeout)
                        : cpu::collectives_over(world);
  cpu::CpuBackend backend(*collectives);
  world.all_gather(world.everyone(), "", "the start of the step");
  const auto start = std::chrono::steady_clock::now();
  const RankResult mine = execute(program, world.rank(), backend, std::move(shards), seed, {});
  world.all_gather(world.everyone(), "", "the end of the step");
  const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
  return {world.gather_results(mine), taken.count()};
}

}  // namespace dtplan::runtime::mpi
