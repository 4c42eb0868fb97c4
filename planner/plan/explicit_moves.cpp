#include "planner/plan/explicit_moves.h"

#include <algorithm>

#include "planner/base/text.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

bool ends_stage(const Program::Command& instruction) {
  const auto* op = instruction.as<Instruction::Op>();
  return op != nullptr ? !op->is_view : instruction.as<Instruction::Output>() != nullptr;
}

}  // namespace

void check_only_explicit_moves(const Program& program) {
  const Graph& graph = program.graph();
  const std::vector<Program::Command>& steps = program.commands;
  for (int index = 0; index < count(steps); ++index) {
    if (program.commands[index].collectives.empty()) continue;
    const int last =
        static_cast<int>(std::find_if(steps.begin() + index, steps.end(), ends_stage) - steps.begin());
    const auto* reader = last < count(steps) ? steps[last].as<Instruction::Op>() : nullptr;
    if (reader != nullptr && graph.nodes[reader->node].is(OpKind::redistribute)) continue;
    const std::string who = reader != nullptr ? graph.describe(reader->node)
                                              : describe_command(program, std::min(last, count(steps) - 1));

    const Program::Value& start = program.values[std::ranges::max(program.commands[index].reads)];
    const std::string has = to_string(program.text(start.tensor, start.placement));
    const Move& move = program.commands[index].collectives[0].move;
    Placement needed = start.placement;
    for (int axis = 0; axis < count(needed) && index == last; ++axis)
      needed[axis] = has_axis(move.axes, axis) ? AxisPlacement{} : needed[axis];
    for (int step = index; step < last; ++step) {
      const auto* moved = steps[step].as<Instruction::Redistribution>();
      if (moved != nullptr && moved->tensor == start.tensor && moved->from == needed) needed = moved->to;
    }
    throw Rejection(
        "{} needs '{}' in {}, but it is in {}. That takes {}, which --explicit forbids; add a "
        "redistribute op",
        who, graph.tensors[start.tensor].name, to_string(program.text(start.tensor, needed)), has,
        to_string(move, program.mesh));
  }
}

}  // namespace dtplan
