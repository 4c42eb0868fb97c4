#include "planner/step/passes/effects.h"

#include <algorithm>

#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// The indices of the ops that have no rule, take a tensor, and would be left out of a plan.
std::vector<int> dead_unknown_ops(const Graph& graph) {
  std::vector<int> unknown;
  for (int node = 0; node < count(graph.nodes); ++node) {
    if (graph.nodes[node].operation->is_fallback() && !graph.nodes[node].inputs.empty())
      unknown.push_back(node);
  }
  if (unknown.empty()) return unknown;
  const std::vector<bool> live = live_nodes(graph);
  std::erase_if(unknown, [&](int node) { return live[node]; });
  return unknown;
}

}  // namespace

void return_written_inputs(GraphBuilder& builder) {
  const Graph& graph = builder.graph();
  std::vector<bool> is_returned(graph.inputs.size());
  for (const GraphOutput& output : graph.outputs) {
    if (output.updates != kNone) is_returned[output.updates] = true;
  }
  for (int index = 0; index < count(graph.inputs); ++index) {
    const GraphInput& input = graph.inputs[index];
    if (!is_returned[index] && builder.was_written(input.tensor))
      builder.add_output({builder.contents_of(input.tensor), kNone, index, graph.label(input) + ".updated"});
  }
}

void check_unknown_views(const GraphBuilder& builder) {
  const Graph& graph = builder.graph();
  for (const int node : dead_unknown_ops(graph)) {
    if (std::ranges::none_of(graph.nodes[node].outputs, [&](TensorId id) { return builder.was_written(id); }))
      continue;
    throw InputError(
        "{}: its result is written to, and no rule says whether that changes '{}'; take the view with a "
        "known "
        "operator, or call run_decompositions() on the export",
        graph.describe(node), graph.tensors[graph.nodes[node].inputs[0]].name);
  }
}

void check_unused_custom_ops(const Graph& graph) {
  for (const int node : dead_unknown_ops(graph)) {
    const Operation& operation = *graph.nodes[node].operation;
    if (operation.name.starts_with("aten.") || operation.name.starts_with("higher_order.") ||
        !operation.writes.empty())
      continue;
    throw InputError(
        "{}: nothing uses its result, and the export does not say what it writes; call run_decompositions() "
        "on the export, which spells writes out",
        graph.describe(node));
  }
}

}  // namespace dtplan
