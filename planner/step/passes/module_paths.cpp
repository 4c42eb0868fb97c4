#include <algorithm>

#include "planner/step/passes/passes.h"

namespace dtplan {
namespace {

std::string owner_of(const GraphInput& input) {
  const size_t dot = input.path.rfind('.');
  return input.kind == InputKind::input || dot == std::string::npos ? "" : input.path.substr(0, dot);
}

}  // namespace

void derive_module_paths(Graph& graph) {
  // By tensor: the module of the parameter that it is, or that it is a view or the gradient of.
  std::vector<std::string> owner(graph.tensors.size());
  for (const GraphInput& input : graph.inputs) owner[input.tensor] = owner_of(input);
  std::vector<std::string> gradient_owner(graph.nodes.size());
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of == kNone) continue;
    for (int node = graph.tensors[output.tensor].producer; node != kNone;) {
      gradient_owner[node] = owner_of(graph.inputs[output.gradient_of]);
      const Node& producer = graph.nodes[node];
      if (!producer.body().is_view()) break;
      node = graph.tensors[producer.viewed()].producer;
    }
  }

  for (int index = 0; index < count(graph.nodes); ++index) {
    Node& node = graph.nodes[index];
    std::string found = gradient_owner[index];
    int latest = kNone;
    for (const TensorId input : node.inputs) {
      if (found.empty()) found = owner[input];
      latest = std::max(latest, graph.tensors[input].producer);
    }
    if (node.body().is_view()) {
      for (const TensorId output : node.outputs) owner[output] = owner[node.viewed()];
    }
    if (found.empty() && latest != kNone) found = graph.nodes[latest].module;
    if (node.module.empty()) node.module = std::move(found);
  }
}

}  // namespace dtplan
