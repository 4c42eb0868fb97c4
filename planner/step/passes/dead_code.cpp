#include "planner/step/passes/dead_code.h"

#include <algorithm>

namespace dtplan {
namespace {

bool has_needed_result(const Node& node, const std::vector<bool>& needed) {
  return std::ranges::any_of(node.outputs, [&](TensorId output) { return needed[output]; });
}

}  // namespace

std::vector<bool> needed_tensors(const Graph& graph) {
  std::vector<bool> needed(graph.tensors.size());
  for (const GraphOutput& output : graph.outputs) needed[output.tensor] = true;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (has_needed_result(*node, needed)) for_each_read(*node, [&](TensorId input) { needed[input] = true; });
  }
  return needed;
}

std::vector<bool> live_nodes(const Graph& graph) {
  const std::vector<bool> needed = needed_tensors(graph);
  std::vector<bool> live;
  for (const Node& node : graph.nodes) live.push_back(has_needed_result(node, needed));
  return live;
}

}  // namespace dtplan
