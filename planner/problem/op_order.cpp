#include "planner/problem/op_order.h"

#include <algorithm>
#include <numeric>

#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// By node: whether it is a slice that an output looks through. As a view it would keep all that it was cut
/// from alive.
std::vector<bool> slices_of_outputs(const Graph& graph) {
  std::vector<bool> is_slice(graph.nodes.size());
  for (const GraphOutput& output : graph.outputs) {
    int node = graph.tensors[output.tensor].producer;
    while (node != kNone && !is_slice[node] && graph.nodes[node].body().is_view()) {
      is_slice[node] = graph.nodes[node].body().contains<prim::Slice>();
      if (!is_slice[node]) node = graph.tensors[graph.nodes[node].viewed()].producer;
    }
  }
  return is_slice;
}

}  // namespace

OpOrder::OpOrder(const Graph& graph, const Pins& pins)
    : graph_(graph), live_(live_nodes(graph)), root_(graph.tensors.size()), uses_(graph.tensors.size()) {
  std::iota(root_.begin(), root_.end(), 0);
  const std::vector<bool> is_copied = slices_of_outputs(graph);
  std::vector<int> ops;
  std::vector<int> ops_until_done(graph.tensors.size());  // By root.
  for (int index = 0; index < count(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (!live_[index]) continue;
    // A pinned view has one placement for all its readers, so it is a tensor in its own right.
    if (node.body().is_view() && !is_copied[index] &&
        std::ranges::none_of(node.outputs, [&](TensorId id) { return pins.tensors.contains(id); })) {
      for (const TensorId output : node.outputs) root_[output] = root_[node.viewed()];
      continue;
    }
    ops.push_back(index);
    for_each_read(node, [&](TensorId input) { ops_until_done[root_[input]] = count(ops); });
    for (const TensorId output : node.outputs) ops_until_done[output] = count(ops);
  }

  // An output is handed over as early as it can be, so that a whole gradient shrinks to its shard at once.
  std::vector<std::vector<int>> outputs_after(ops.size() + 1);
  for (int output = 0; output < count(graph.outputs); ++output) {
    outputs_after[ops_until_done[root_[graph.outputs[output].tensor]]].push_back(output);
  }
  for (size_t done = 0; done <= ops.size(); ++done) {
    for (const int output : outputs_after[done]) {
      const TensorId tensor = graph.outputs[output].tensor;
      uses_[root_[tensor]].push_back({count(jobs_), kNone, tensor});
      jobs_.push_back({kNone, output});
    }
    if (done == ops.size()) break;
    const Node& node = graph.nodes[ops[done]];
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      if (node.body().reads[slot])
        uses_[root_[node.inputs[slot]]].push_back({count(jobs_), slot, node.inputs[slot]});
    }
    jobs_.push_back({ops[done], kNone});
  }
}

std::vector<OpOrder::ViewStep> OpOrder::views(TensorId tensor) const {
  std::vector<ViewStep> steps;
  while (root_[tensor] != tensor) {
    const int producer = graph_.tensors[tensor].producer;
    const Node& view = graph_.nodes[producer];
    steps.push_back(
        {producer, static_cast<int>(std::ranges::find(view.outputs, tensor) - view.outputs.begin())});
    tensor = view.viewed();
  }
  std::ranges::reverse(steps);
  return steps;
}

}  // namespace dtplan
