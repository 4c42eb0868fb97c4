#include "planner/ops/example_call.h"

#include "planner/ops/graph_builder.h"
#include "planner/ops/tracing/elementwise.h"

namespace dtplan {
namespace {

Graph finished(GraphBuilder& builder, const NodeSpec& spec) {
  builder.add_node(spec);
  const std::vector<TensorId> results = builder.graph().nodes.back().outputs;
  for (const TensorId result : results) builder.add_output({result});
  return builder.finish();
}

Attribute guess(const Parameter& parameter, const Shape& shape) {
  if (parameter.type == Parameter::flag) return {false};
  if (parameter.type == Parameter::text) return {std::string("float64")};
  if (!parameter.is_list)
    return parameter.type == Parameter::integer ? Attribute{int64_t{1}} : Attribute{0.5};
  if (parameter.name.find("dim") != std::string::npos) return {Attribute::List{{int64_t{-1}}}};
  Attribute::List sizes;
  for (const int64_t size : shape) sizes.push_back({size});
  return {sizes};
}

Graph call_on(const std::shared_ptr<const Registry>& registry, const Definition& definition,
              const Shape& shape, DType dtype) {
  GraphBuilder builder(registry);
  NodeSpec spec{definition.signature.name + "." + definition.signature.overloads[0], {}, {}, "", "", true};
  std::vector<TensorType> types;
  const auto new_input = [&](const std::string& name) {
    const bool indexes = name.starts_with("ind") || name == "target";
    types.push_back({types.size() < definition.example.size() ? definition.example[types.size()] : shape,
                     indexes ? DType::int64 : dtype});
    return Attribute{Slot{builder.add_input(name, types.back(), InputKind::input)}};
  };
  for (const Parameter& parameter : definition.signature.parameters) {
    const bool is_tensor = parameter.type == Parameter::tensor;
    if (parameter.default_value && !(is_tensor && types.size() < definition.example.size())) continue;
    Attribute value = is_tensor ? new_input(parameter.name) : guess(parameter, shape);
    if (is_tensor && parameter.is_list) value = {Attribute::List{value}};
    spec.arguments.push_back({parameter.name, std::move(value)});
  }
  const Trace trace(types);
  const size_t results =
      definition.write(Call(definition.signature, spec.arguments, trace.inputs())).values.size();
  for (size_t index = 0; index < results; ++index)
    spec.results.push_back({results == 1 ? "result" : fmt::format("result{}", index)});
  return finished(builder, spec);
}

}  // namespace

std::optional<Graph> example_call(const std::shared_ptr<const Registry>& registry,
                                  const Definition& definition) {
  if (!definition.example.empty()) return call_on(registry, definition, {}, DType::float64);
  for (const DType dtype : {DType::float64, DType::int64}) {
    for (const Shape& shape : {Shape{5, 5}, Shape{5, 5, 5}, Shape{5, 5, 5, 5}, Shape{5}}) {
      try {
        return call_on(registry, definition, shape, dtype);
      } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): on to the next guess.
      }
    }
  }
  return std::nullopt;
}

Graph isolated(const Graph& graph, const Node& node, const std::shared_ptr<const Registry>& registry) {
  GraphBuilder builder(registry);
  NodeSpec spec = spec_of(graph, node);
  for (Argument& argument : spec.arguments) {
    for_each_slot(argument.value, [&](int& id) {
      const Tensor& tensor = graph.tensors[id];
      id = builder.add_input(
          builder.graph().by_name.contains(tensor.name) ? builder.fresh_name(tensor.name) : tensor.name,
          tensor.type, InputKind::input);
    });
  }
  return finished(builder, spec);
}

}  // namespace dtplan
