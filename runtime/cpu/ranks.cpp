#include "runtime/cpu/ranks.h"

#include <algorithm>
#include <chrono>

#include "planner/base/parallel.h"
#include "planner/plan/segments.h"
#include "runtime/comm/thread_group.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/host/scatter.h"
#include "runtime/symmetric/cpu_device.h"

namespace dtplan::runtime::cpu {

void load_libraries(const Program& program) {
  if (std::ranges::any_of(program.graph().nodes, [](const Node& node) {
        return node.body().contains<prim::Contract>() || node.body().contains<prim::Linalg>() ||
               node.body().contains<prim::Custom>();
      }))
    load_blas();
}

std::vector<Array> scatter_inputs(const Program& program, const std::vector<Array>& inputs, int rank) {
  std::vector<Array> shards(inputs.size());
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (inputs[input].storage && holds(program, rank, program.graph().inputs[input].tensor))
      shards[input] = scatter_shard(inputs[input], program.inputs[input], program.mesh, rank);
  }
  return shards;
}

int64_t largest_message(const Program& program) {
  int64_t largest = 1;
  for (const Program::Command& command : program.commands) {
    if (command.collectives.empty() && !command.send) continue;
    if (!command.sharded || command.send) {
      for (const int value : {command.reads[0], command.writes[0]}) {
        const auto& [tensor, placement] = program.values[value];
        largest = std::max(
            largest, local_bytes(program.graph().tensors[tensor].type.padded(), placement, program.mesh));
      }
      continue;
    }
    const Body& body = program.graph().nodes[command.as<Instruction::Op>()->node].body();
    for (int value = 0; value < count(body.equations); ++value) {
      const ShardedBody::Entry& entry = command.sharded->values[value];
      if (entry.reduced_axes == 0 && entry.routed_axes == 0) continue;
      const int sent = entry.routed_axes != 0 ? body.equations[value].operands[0] : value;
      largest = std::max(
          largest, local_bytes(body.equations[sent].type, command.sharded->values[sent].made, program.mesh));
    }
  }
  return largest;
}

MeshRun run_on_threads(const Program& program, const std::vector<Array>& inputs, uint64_t seed,
                       const Observer& observer, const RankOptions& options) {
  const int ranks = program.mesh.gpu_count();
  load_libraries(program);
  std::vector<std::vector<Array>> shards(ranks);
  parallel_for(ranks, available_threads(),
               [&](int rank) { shards[rank] = scatter_inputs(program, inputs, rank); });
  symmetric::HostHeaps heaps;
  if (options.symmetric) heaps = symmetric::HostHeaps::allocate(ranks, largest_message(program));

  MeshRun run{std::vector<RankResult>(ranks)};
  const auto start = std::chrono::steady_clock::now();
  ThreadGroup(ranks, options.timeout).run([&](Messenger& messenger) {
    const int rank = messenger.rank();
    const std::unique_ptr<Collectives> collectives =
        options.symmetric ? collectives_over(symmetric::open_on_cpu(heaps, messenger, options.timeout))
                          : collectives_over(messenger);
    CpuBackend backend(*collectives);
    run.ranks[rank] = execute(program, rank, backend, std::move(shards[rank]), seed, observer);
  });
  run.wall_time = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  return run;
}

}  // namespace dtplan::runtime::cpu
