#include "planner/ops/graph_builder.h"
#include "planner/step/passes/passes.h"

namespace dtplan {

Graph in_float64(const Graph& graph, const std::shared_ptr<const Registry>& registry) {
  GraphBuilder builder(registry);
  const auto wide = [&](TensorId id) {
    const TensorType& type = graph.tensors[id].type;
    return TensorType{type.shape, is_floating(type.dtype) ? DType::float64 : type.dtype};
  };
  for (const GraphInput& input : graph.inputs)
    builder.add_input(graph.tensors[input.tensor].name, wide(input.tensor), input.kind, input.path);
  for (const Node& node : graph.nodes) {
    NodeSpec spec = spec_of(graph, node);
    for (Argument& argument : spec.arguments) {
      const auto* text = argument.value.as<std::string>();
      if (argument.name.ends_with("dtype") && text != nullptr && is_floating(parse_dtype(*text)))
        argument.value = {std::string("float64")};
    }
    for (size_t result = 0; result < node.outputs.size(); ++result)
      spec.results[result].type = wide(node.outputs[result]);
    builder.add_node(spec);
  }
  Graph result = builder.finish();
  result.inputs = graph.inputs;
  result.outputs = graph.outputs;
  result.has_recorded_backward = graph.has_recorded_backward;
  return result;
}

}  // namespace dtplan
