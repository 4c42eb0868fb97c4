#include "planner/compare/reordering.h"

#include <algorithm>
#include <utility>

#include "planner/compare/graph_match.h"

namespace dtplan {

void adopt_order(Model& model, const Model& old) {
  const GraphMatch match = match_graphs(old, model);
  if (!match.is_same || std::ranges::is_sorted(match.nodes.to_new)) return;
  Graph& graph = model.graph;
  const std::vector<Tensor> tensors = std::exchange(graph.tensors, {});
  const std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::vector<TensorId> new_ids(tensors.size());
  const auto add = [&](TensorId& tensor, int producer) {
    new_ids[tensor] = count(graph.tensors);
    graph.tensors.push_back({tensors[tensor].name, tensors[tensor].type, producer});
    tensor = new_ids[tensor];
  };
  for (GraphInput& input : graph.inputs) add(input.tensor, kNone);
  for (const int index : match.nodes.to_new) {
    Node& node = graph.nodes.emplace_back(nodes[index]);
    for (TensorId& input : node.inputs) input = new_ids[input];
    for (TensorId& output : node.outputs) add(output, count(graph.nodes) - 1);
  }
  for (GraphOutput& output : graph.outputs) output.tensor = new_ids[output.tensor];
  for (auto& [name, tensor] : graph.by_name) tensor = new_ids[tensor];
  for (auto& [tensor, pin] : std::exchange(model.tensor_pins, {}))
    model.tensor_pins[new_ids[tensor]] = std::move(pin);
}

}  // namespace dtplan
