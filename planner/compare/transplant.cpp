#include "planner/compare/transplant.h"

#include <algorithm>

#include "planner/base/overloaded.h"
#include "planner/compare/carrier.h"
#include "planner/compare/graph_match.h"
#include "planner/plan/device_memory.h"
#include "planner/plan/verify.h"

namespace dtplan {
namespace {

/// Throws a Rejection if a placement has no counterpart.
void copy_steps(const Plan& old, const GraphMatch& match, Plan& plan) {
  const Carrier carrier(old, plan.graph(), plan.mesh);
  const auto carry = [&](TensorId tensor, Placement& placement) {
    std::optional<Placement> carried = carrier.carried(tensor, placement, match.tensors.to_new[tensor]);
    if (!carried) throw Rejection("a placement has no counterpart");
    placement = std::move(*carried);
  };
  plan.inputs.resize(old.inputs.size());
  plan.outputs.resize(old.outputs.size());
  for (size_t input = 0; input < old.inputs.size(); ++input)
    carry(old.graph().inputs[input].tensor, plan.inputs[match.inputs.to_new[input]] = old.inputs[input]);
  for (size_t output = 0; output < old.outputs.size(); ++output)
    carry(old.graph().outputs[output].tensor,
          plan.outputs[match.outputs.to_new[output]] = old.outputs[output]);

  plan.instructions = old.instructions;
  const Overloaded renumber{
      [&](Instruction::Op& op) {
        const Node& node = old.graph().nodes[op.node];
        for (size_t slot = 0; slot < node.inputs.size(); ++slot)
          carry(node.inputs[slot], op.strategy.inputs[slot]);
        for (size_t result = 0; result < node.outputs.size(); ++result)
          carry(node.outputs[result], op.strategy.outputs[result]);
        op.node = match.nodes.to_new[op.node];
      },
      [&](Instruction::Redistribution& step) {
        carry(step.tensor, step.from);
        carry(step.tensor, step.to);
        step.tensor = match.tensors.to_new[step.tensor];
        step.move = find_move(step.from, step.to).value_or(step.move);
      },
      [&](Instruction::Output& output) { output.index = match.outputs.to_new[output.index]; },
  };
  for (Instruction& instruction : plan.instructions) std::visit(renumber, instruction.action);
}

}  // namespace

std::optional<PlannedProgram> transplant(const Plan& old, Plan target) {
  const GraphMatch match = match_graphs(old.model(), target.model());
  if (!match.has_same_form) return std::nullopt;
  try {
    copy_steps(old, match, target);
    Program program = lower(target);
    record_program(program, target.summary.lower_bound, target);
    if (target.fits_gpu)
      target.memory_limit = room_for_tensors(target.cluster.gpu, target.summary.overhead(Overhead::nccl));
    verify(target);
    return PlannedProgram{std::move(target), std::move(program)};
  } catch (const Rejection&) {
    return std::nullopt;
  }
}

}  // namespace dtplan
