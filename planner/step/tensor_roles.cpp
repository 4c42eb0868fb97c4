#include "planner/step/tensor_roles.h"

#include <algorithm>

#include "planner/step/passes/structure.h"

namespace dtplan {

std::vector<TensorRole> tensor_roles(const Graph& graph) {
  const std::vector<TensorId> root = storage_roots(graph);
  std::vector<TensorRole> roles(graph.tensors.size(), TensorRole::activation);
  std::vector<bool> feeds_compute(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    if (node.operation->accumulates || node.phase == Phase::update || node.body().is_view()) continue;
    for_each_read(node, [&](TensorId input) { feeds_compute[root[input]] = true; });
  }
  const auto mark_gradient = [&](TensorId tensor) {
    if (!feeds_compute[root[tensor]]) roles[root[tensor]] = TensorRole::gradient;
  };
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone) mark_gradient(output.tensor);
    if (!replaces_input(graph, output)) continue;
    const bool is_parameter = graph.inputs[output.updates].kind == InputKind::parameter;
    roles[root[output.tensor]] = is_parameter ? TensorRole::updated_parameter : TensorRole::optimizer_state;
    // An update's first operand is the gradient.
    mark_gradient(graph.nodes[graph.tensors[output.tensor].producer].inputs[0]);
  }
  for (const Node& node : graph.nodes) {
    if (node.operation->accumulates && roles[node.outputs[0]] == TensorRole::gradient)
      mark_gradient(node.inputs[0]);
  }
  for (const GraphInput& input : graph.inputs) {
    if (input.kind == InputKind::parameter) roles[input.tensor] = TensorRole::parameter;
    if (input.kind == InputKind::optimizer_state) roles[input.tensor] = TensorRole::optimizer_state;
  }
  for (TensorId tensor = 0; tensor < count(roles); ++tensor) roles[tensor] = roles[root[tensor]];
  return roles;
}

std::vector<bool> background_tensors(const Graph& graph, const std::vector<TensorRole>& roles) {
  const std::vector<TensorId> root = storage_roots(graph);
  const auto heavy = [](const Node& node) { return is_heavy(node.body()); };
  const auto first_heavy = std::ranges::find_if(graph.nodes, heavy) - graph.nodes.begin();
  const auto last_heavy =
      graph.nodes.rend() - std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), heavy) - 1;
  std::vector<bool> is_background(graph.tensors.size());
  for (TensorId tensor = 0; tensor < count(roles); ++tensor) {
    is_background[tensor] =
        roles[tensor] == TensorRole::parameter ||
        (roles[tensor] == TensorRole::gradient && graph.tensors[tensor].producer < last_heavy);
  }
  for (int index = 0; index < count(graph.nodes) && index <= first_heavy; ++index) {
    const Node& node = graph.nodes[index];
    if (node.body().is_view()) continue;
    for_each_read(node, [&](TensorId input) { is_background[root[input]] = false; });
  }
  for (TensorId tensor = 0; tensor < count(roles); ++tensor)
    is_background[tensor] = is_background[root[tensor]];
  return is_background;
}

int typical_bucket(const Graph& graph) {
  constexpr int64_t kMinBuckets = 24, kMaxMembers = 4;
  const int64_t parameters = std::ranges::count(graph.inputs, InputKind::parameter, &GraphInput::kind);
  return static_cast<int>(std::clamp<int64_t>(parameters / kMinBuckets, 1, kMaxMembers));
}

bool replaces_input(const Graph& graph, const GraphOutput& output) {
  const int producer = graph.tensors[output.tensor].producer;
  return output.updates != kNone && producer != kNone && graph.nodes[producer].phase == Phase::update;
}

}  // namespace dtplan
