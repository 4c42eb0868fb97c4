#include "runtime/check/runnable.h"

#include <algorithm>
#include <cmath>

#include "planner/base/limits.h"
#include "runtime/check/unsharded.h"
#include "runtime/host/memory.h"

namespace dtplan::runtime {

double process_bytes_to_prove(const Program& program, const Hosting& hosting) {
  const Graph& graph = program.graph();
  const double ranks = program.mesh.gpu_count();
  const double own_ranks = hosting.local_processes > 0 ? 1 : ranks;
  double whole = 0;   // The inputs, and both runs' outputs.
  double shards = 0;  // Of the inputs for its own ranks, and of the outputs from all.
  for (int index = 0; index < count(graph.inputs); ++index) {
    const TensorType& type = graph.tensors[graph.inputs[index].tensor].type;
    whole += static_cast<double>(type.bytes());
    shards += own_ranks * static_cast<double>(local_bytes(type, program.inputs[index], program.mesh));
  }
  for (int index = 0; index < count(graph.outputs); ++index) {
    const TensorType& type = graph.tensors[graph.outputs[index].tensor].type;
    whole += 2 * static_cast<double>(type.bytes());
    shards += ranks * static_cast<double>(local_bytes(type, program.outputs[index], program.mesh));
  }
  const double computing = hosting.on_gpus ? 0 : host_bytes_to_run(program) * own_ranks / ranks;
  return whole + std::max({shards, computing, host_bytes_to_run(reference_program(program))});
}

void check_runnable(const Program& program, const Hosting& hosting) {
  const int processes = std::max(1, hosting.local_processes);
  const double needed = process_bytes_to_prove(program, hosting);
  if (const double available = available_host_bytes(processes); needed > available) {
    throw MachineError(
        "{} needs about {} of memory{}, and this machine has {} free{}; run a smaller model, batch or "
        "sequence, check the plan with 'dtplan verify', or only time it on GPUs with --no-check",
        hosting.on_gpus ? "checking this against the CPU" : "running this on CPU ranks",
        format_bytes(std::llround(std::min(needed, 9e18))),
        processes == 1 ? "" : fmt::format(" in each of the node's {} processes", processes),
        format_bytes(std::llround(available)), processes == 1 ? "" : " for each");
  }
  if (hosting.local_processes == 0 && program.mesh.gpu_count() > limits::kCpuRanks) {
    throw MachineError("the mesh has {} ranks, and at most {} run as threads; use a smaller one",
                       program.mesh.gpu_count(), limits::kCpuRanks);
  }
  check_bodies(program);
}

void check_bodies(const Program& program) {
  for (const Program::Command& command : program.commands) {
    const auto* op = command.as<Instruction::Op>();
    if (op == nullptr || program.graph().nodes[op->node].body().can_run()) continue;
    const Operation& operation = *program.graph().nodes[op->node].operation;
    throw InputError("{} can be planned but not run: {}; give it a forward body with --rules",
                     program.graph().describe(op->node),
                     operation.is_fallback() ? operation.fallback_reason : "it has only a rule");
  }
}

}  // namespace dtplan::runtime
