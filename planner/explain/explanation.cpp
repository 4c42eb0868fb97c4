#include "planner/explain/explanation.h"

#include <algorithm>
#include <unordered_map>

namespace dtplan {
namespace {

void describe_input(const PlanIndex& index, int input, Explanation& out) {
  const TensorId tensor = out.subject();
  out.kind = Explanation::Kind::input;
  out.operands = {{"stored", tensor, index.plan().inputs[input], true}};
  out.moves_after = index.moves_of(tensor);
  out.legality = legality_of_input(index.plan(), input);
}

void describe_op(const PlanIndex& index, int command, Explanation& out) {
  const auto& op = *index.program().commands[command].as<Instruction::Op>();
  const Node& node = index.graph().nodes[op.node];
  out.kind = op.is_view ? Explanation::Kind::view : Explanation::Kind::op;
  for (int slot = 0; slot < count(node.inputs); ++slot) {
    if (node.body().reads[slot])
      out.operands.push_back(
          {slot_name(*node.operation, slot), node.inputs[slot], op.strategy.inputs[slot], false});
  }
  out.moves_before = index.moves_before(command);
  for (int result = 0; result < count(node.outputs); ++result) {
    const TensorId tensor = node.outputs[result];
    out.operands.push_back({result_name(*node.operation, result), tensor, op.strategy.outputs[result], true});
    out.moves_after.insert(out.moves_after.end(), index.moves_of(tensor).begin(),
                           index.moves_of(tensor).end());
  }
}

void add_runners_up(const PlanIndex& index, const ExplainOptions& options, std::vector<Explanation>& all) {
  std::vector<std::pair<Nanoseconds, Explanation*>> choices;
  for (Explanation& one : all) {
    if (one.kind != Explanation::Kind::input && one.kind != Explanation::Kind::op) continue;
    const SubjectTime time = time_of(index, one.subject());
    choices.emplace_back((time.compute + time.comm) * count(one.alike), &one);
  }
  std::ranges::stable_sort(choices, std::greater(), &std::pair<Nanoseconds, Explanation*>::first);
  choices.resize(std::min(count(choices), options.max_searched));
  std::vector<TensorId> tensors;
  tensors.reserve(choices.size());
  for (const auto& [time, one] : choices) tensors.push_back(one->subject());
  std::vector<RunnersUp> found = find_runners_up(index, tensors, options);
  for (size_t place = 0; place < found.size(); ++place)
    choices[place].second->runners_up = std::move(found[place]);
}

}  // namespace

const Placement& Explanation::placement() const {
  const auto is_subject = [&](const Operand& operand) {
    return operand.is_result && operand.tensor == subject();
  };
  return std::ranges::find_if(operands, is_subject)->placement;
}

std::vector<Explanation> explain(const AxisRoles& roles, const std::vector<std::vector<TensorId>>& groups,
                                 const ExplainOptions& options) {
  const PlanIndex& index = roles.index();
  std::vector<Explanation> all;
  std::unordered_map<const Operation*, Legality> legalities;
  for (const std::vector<TensorId>& group : groups) {
    Explanation& out = all.emplace_back(Explanation{group});
    const TensorId tensor = out.subject();
    out.roles = roles.of_tensor(tensor);
    out.readers = index.readers_of(tensor);
    if (const int input = index.input_of(tensor); input != kNone) {
      describe_input(index, input, out);
    } else if (const int command = index.command_of(tensor); command != kNone) {
      describe_op(index, command, out);
      const Operation* operation =
          index.graph().nodes[index.graph().tensors[tensor].producer].operation.get();
      out.legality =
          memoized(legalities, operation, [&] { return legality_of(*operation, index.plan().mesh); });
    }
  }
  add_runners_up(index, options, all);
  return all;
}

SubjectTime time_of(const PlanIndex& index, TensorId tensor) {
  std::vector<int> commands;
  std::vector<TensorId> results = {tensor};
  if (const int own = index.command_of(tensor); own != kNone) {
    commands.push_back(own);
    results = index.graph().nodes[index.graph().tensors[tensor].producer].outputs;
  }
  for (const TensorId result : results)
    commands.insert(commands.end(), index.moves_of(result).begin(), index.moves_of(result).end());
  SubjectTime time;
  for (const int id : commands) {
    const Program::Command& command = index.program().commands[id];
    time.compute += command.compute * command.runs(index.graph());
    time.comm += (command.time() - command.compute) * command.runs(index.graph());
    time.exposed += index.exposed(id);
  }
  return time;
}

}  // namespace dtplan
