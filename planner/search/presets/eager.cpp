#include "planner/search/presets/eager.h"

#include <algorithm>

namespace dtplan {
namespace {

using Transfer = Formulation::Transfer;

int index_or_first(const std::vector<int>& states, int wanted) {
  const auto found = std::ranges::find(states, wanted);
  return found == states.end() ? 0 : static_cast<int>(found - states.begin());
}

/// A factory such as zeros_like takes the placement of the tensor that it is like, and any other is
/// replicated.
int factory_strategy(const Formulation& formulation, int node, const std::vector<const Placement*>& placed) {
  const SearchSpace& space = formulation.space();
  const Node& op = space.graph().nodes[node];
  if (op.inputs.empty() || placed[op.inputs[0]] == nullptr ||
      space.graph().tensors[op.inputs[0]].type.shape != op.body().result_type(0).shape)
    return 0;
  return index_or_first(space.strategies(node).placements[op.inputs.size()],
                        space.routes(op.outputs[0]).find(*placed[op.inputs[0]]));
}

int cheapest_to_reach(const Formulation& formulation, const std::vector<const Transfer*>& operands,
                      const solver::Choice& choice) {
  std::vector<double> times(formulation.states(operands[0]->target).size());
  for (const Transfer* operand : operands) {
    const std::vector<int>& wanted = formulation.states(operand->target);
    for (size_t option = 0; option < times.size(); ++option)
      times[option] +=
          formulation.access(*operand).time(formulation.state(operand->source, choice), wanted[option]);
  }
  return solver::argmin(times.data(), count(times));
}

}  // namespace

solver::Choice eager_choice(const Formulation& formulation, const solver::Choice& inputs_like) {
  const SearchSpace& space = formulation.space();
  const Graph& graph = space.graph();
  solver::Choice choice(formulation.nodes().size(), kNone);
  std::vector<const Placement*> placed(graph.tensors.size());
  for (int index = 0; index < count(graph.inputs); ++index) {
    const RouteTable& routes = space.routes(graph.inputs[index].tensor);
    const std::vector<int>& states = formulation.states(formulation.input_port(index));
    auto start = graph.inputs[index].kind != InputKind::input
                     ? states.begin()
                     : std::ranges::min_element(states, {}, [&](int state) { return routes.bytes(state); });
    if (!inputs_like.empty()) start = states.begin() + inputs_like[formulation.input_port(index).node];
    choice[formulation.input_port(index).node] = static_cast<int>(start - states.begin());
    placed[graph.inputs[index].tensor] = &routes.placement(*start);
  }

  HashMap<std::vector<int>, int> decided;  // By the op and its operands' placements, as DTensor caches it.
  for (int job = 0; job < count(space.op_order().jobs()); ++job) {
    const auto [node, output] = space.op_order().jobs()[job];
    const int own = node == kNone ? formulation.output_port(output).node : formulation.op_node(job);
    std::vector<const Transfer*> operands;
    std::vector<int> key;
    for (const Transfer& transfer : formulation.transfers(job)) {
      const int state = formulation.state(transfer.source, choice);
      if (transfer.target.node != own) {
        choice[transfer.target.node] = index_or_first(formulation.states(transfer.target), state);
        continue;
      }
      operands.push_back(&transfer);
      key.insert(key.end(), {transfer.access, state, transfer.target.list});
    }
    if (choice[own] != kNone) continue;
    choice[own] =
        operands.empty()
            ? factory_strategy(formulation, node, placed)
            : memoized(decided, key, [&] { return cheapest_to_reach(formulation, operands, choice); });
    for (size_t result = 0; node != kNone && result < graph.nodes[node].outputs.size(); ++result) {
      const TensorId tensor = graph.nodes[node].outputs[result];
      placed[tensor] = &space.routes(tensor).placement(
          space.strategies(node).placements[graph.nodes[node].inputs.size() + result][choice[own]]);
    }
  }
  return choice;
}

}  // namespace dtplan
