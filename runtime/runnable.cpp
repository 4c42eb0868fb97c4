#include "runtime/runnable.h"

#include <algorithm>
#include <cmath>

#include "planner/base/limits.h"
#include "runtime/host_memory.h"
#include "runtime/unsharded.h"

namespace dtplan::runtime {

void check_runnable(const Plan& plan, const Program& program) {
  const Plan single = reference_plan(plan);
  const Program single_program = lower(single);
  double boundary_bytes = 0;
  for (const GraphInput& input : plan.graph().inputs)
    boundary_bytes += static_cast<double>(plan.graph().tensors[input.tensor].type.bytes());
  for (const GraphOutput& output : plan.graph().outputs)
    boundary_bytes += 2 * static_cast<double>(plan.graph().tensors[output.tensor].type.bytes());
  const double needed =
      boundary_bytes + std::max(host_bytes_to_run(plan, program), host_bytes_to_run(single, single_program));
  if (const double available = available_host_bytes(); needed > available) {
    throw MachineError(
        "running this on CPU ranks needs about {} of memory, and this machine has {} free; "
        "run a smaller model, batch or sequence, check the plan with 'dtplan verify', or only time it on "
        "GPUs with --no-check",
        format_bytes(std::llround(std::min(needed, 9e18))), format_bytes(std::llround(available)));
  }
  if (plan.mesh.rank_count() > limits::kCpuRanks) {
    throw MachineError("the mesh has {} ranks, and at most {} run as threads; use a smaller one",
                       plan.mesh.rank_count(), limits::kCpuRanks);
  }
  check_bodies(plan);
}

void check_bodies(const Plan& plan) {
  for (const Instruction& instruction : plan.instructions) {
    const auto* op = instruction.as<Instruction::Op>();
    if (op == nullptr || plan.graph().nodes[op->node].body().can_run()) continue;
    const Operation& operation = *plan.graph().nodes[op->node].operation;
    throw InputError("{} can be planned but not run: {}; give it a forward body with --rules",
                     plan.graph().describe(op->node),
                     operation.is_fallback() ? operation.fallback_reason : "it has only a rule");
  }
}

}  // namespace dtplan::runtime
