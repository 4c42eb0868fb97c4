#include "planner/compare/plan_items.h"

#include "planner/base/text.h"
#include "planner/compare/plan_words.h"

namespace dtplan {
namespace {

using Subject = Change::Subject;

/// By tensor: an input's path, or else the name.
std::vector<const std::string*> labels_of(const Graph& graph) {
  std::vector<const std::string*> labels;
  for (const Tensor& tensor : graph.tensors) labels.push_back(&tensor.name);
  for (const GraphInput& input : graph.inputs) labels[input.tensor] = &graph.label(input);
  return labels;
}

}  // namespace

PlanItems::PlanItems(const PlannedProgram& planned) {
  const Plan& plan = planned.plan;
  const Graph& graph = plan.graph();
  const std::vector<const std::string*> labels = labels_of(graph);
  const auto item = [&](Subject subject, std::string what, TensorId tensor, std::string placements) {
    const int producer = graph.tensors[tensor].producer;
    return PlanItem{subject,
                    std::move(what),
                    *labels[tensor],
                    producer == kNone ? "" : graph.nodes[producer].module,
                    std::move(placements),
                    tensor};
  };
  const auto bytes = [&](TensorId tensor, const Placement& placement) {
    return local_bytes(graph.tensors[tensor].type, placement, plan.mesh);
  };

  for (int index = 0; index < count(graph.inputs); ++index) {
    const GraphInput& input = graph.inputs[index];
    inputs.push_back(item(Subject::input, input.kind == InputKind::parameter ? "parameter" : "input",
                          input.tensor, placement_words(plan, input.tensor, plan.inputs[index])));
    inputs.back().memory_bytes = bytes(input.tensor, plan.inputs[index]);
  }
  for (const Node& node : graph.nodes) {
    nodes.push_back(node.outputs.empty() ? PlanItem{Subject::op, node.operation->name}
                                         : item(Subject::op, node.operation->name, node.outputs[0], ""));
  }
  for (int index = 0; index < count(graph.outputs); ++index) {
    const GraphOutput& output = graph.outputs[index];
    // A gradient follows its parameter, whose line says it all.
    const bool is_own = output.placed_like() == kNone;
    outputs.push_back(item(Subject::output, "output", output.tensor,
                           is_own ? placement_words(plan, output.tensor, plan.outputs[index]) : ""));
    outputs.back().name = output.name;
  }

  for (size_t index = 0; index < plan.instructions.size(); ++index) {
    const Instruction& instruction = plan.instructions[index];
    PlanItem* priced = nullptr;
    if (const auto* op = instruction.as<Instruction::Op>(); op != nullptr && !op->is_view) {
      const Node& node = graph.nodes[op->node];
      priced = &nodes[op->node];
      priced->placements = strategy_words(plan, node, op->strategy);
      for (const Program::Collective& inner : planned.program.commands[index].collectives)
        priced->placements += " with " + to_string(inner.move, plan.mesh);
      for (int result = 0; result < count(node.outputs); ++result)
        priced->memory_bytes += bytes(node.outputs[result], op->strategy.outputs[result]);
    } else if (const auto* step = instruction.as<Instruction::Redistribution>()) {
      if (!step->move.is_collective() && instruction.time == 0) continue;
      priced = &moves.emplace_back(item(
          Subject::move,
          fmt::format("{} over {}", step->move.is_collective() ? to_string(step->move.kind) : "local move",
                      join(plan.mesh.names(step->move.axes), ",")),
          step->tensor,
          placement_words(plan, step->tensor, step->from) + " -> " +
              placement_words(plan, step->tensor, step->to)));
      priced->memory_bytes = bytes(step->tensor, step->to);
    } else {
      continue;
    }
    const int runs = planned.program.commands[index].runs(graph);
    priced->time = checked_add(priced->time, checked_mul(instruction.time, runs));
    priced->comm_bytes = checked_add(priced->comm_bytes, checked_mul(instruction.comm_bytes, runs));
  }
}

}  // namespace dtplan
