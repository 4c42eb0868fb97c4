#include "planner/ops/graph_builder.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "planner/base/text.h"
#include "planner/ops/elementwise.h"

namespace dtplan {
namespace {

/// Replaces each tensor id by the next slot, and notes which tensor fills it.
void number_slots(Attribute& attribute, std::vector<TensorId>& inputs) {
  if (auto* slot = std::get_if<Slot>(&attribute.value)) {
    inputs.push_back(slot->index);
    slot->index = count(inputs) - 1;
  } else if (auto* items = std::get_if<Attribute::List>(&attribute.value)) {
    for (Attribute& item : *items) number_slots(item, inputs);
  }
}

/// In the signature's order and without the ignored ones, so that equal calls look equal.
std::vector<Argument> normal_arguments(const std::vector<Argument>& given, const Definition* definition) {
  if (definition == nullptr) return given;
  std::vector<Argument> arguments;
  for (const Parameter& parameter : definition->signature.parameters) {
    const auto found = std::ranges::find(given, parameter.name, &Argument::name);
    if (found != given.end()) arguments.push_back(*found);
  }
  return arguments;
}

void append_type(std::string& key, const TensorType& type) {
  key += static_cast<char>(type.dtype);
  key += static_cast<char>(type.rank());
  for (const int64_t size : type.shape) key.append(reinterpret_cast<const char*>(&size), sizeof size);
}

/// A file may give a result another dtype than the inferred one: PyTorch's devices differ in that.
bool conform(std::vector<Value>& results, const std::vector<ResultSpec>& specs) {
  if (results.size() != specs.size()) {
    throw InputError("it has {} results, but {} are named", results.size(), specs.size());
  }
  bool changed = false;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::optional<TensorType>& declared = specs[i].type;
    if (!declared || *declared == results[i].type()) continue;
    if (declared->shape != results[i].shape()) {
      throw InputError("result '{}' has shape {}, not the {} that is declared", specs[i].name,
                       to_string(results[i].shape()), to_string(declared->shape));
    }
    results[i] = cast(results[i], declared->dtype);
    changed = true;
  }
  return changed;
}

}  // namespace

void GraphBuilder::check_new_name(const std::string& name) const {
  if (name.empty()) throw InputError("a tensor's name is empty");
  if (graph_.by_name.contains(name)) throw InputError("two tensors are named '{}'; rename one", name);
}

TensorId GraphBuilder::add_tensor(const std::string& name, const TensorType& type, int producer) {
  graph_.by_name.emplace(name, count(graph_.tensors));
  graph_.tensors.push_back({name, type, producer});
  return count(graph_.tensors) - 1;
}

TensorId GraphBuilder::add_input(const std::string& name, const TensorType& type, InputKind kind,
                                 std::string path) {
  check_new_name(name);
  check_shape(type.shape);
  graph_.inputs.push_back({add_tensor(name, type, kNone), kind, std::move(path)});
  return graph_.inputs.back().tensor;
}

Operation GraphBuilder::trace(const NodeSpec& spec, const Resolution& resolution,
                              std::vector<Argument> arguments, const std::vector<TensorId>& inputs) const {
  Operation operation{resolution.name, std::move(arguments), {}, spec.fallback_reason};
  std::vector<TensorType> types;
  types.reserve(inputs.size());
  for (const TensorId input : inputs) types.push_back(graph_.tensors[input].type);
  Trace tracing(types);
  std::vector<Value> results;
  if (resolution.definition != nullptr) {
    const Definition& definition = *resolution.definition;
    results = definition.write(Call(definition.signature, operation.arguments, tracing.inputs())).values;
    operation.declares_results = conform(results, spec.results);
  } else {
    if (operation.fallback_reason.empty()) operation.fallback_reason = "no rule is known for it";
    operation.declares_results = true;
    for (const ResultSpec& result : spec.results) {
      if (!result.type) {
        const std::string hint = did_you_mean(resolution.name + ".default", registry_.names());
        throw InputError(
            R"(unknown operator{} To plan it replicated, write each result as {{"name", "shape", "dtype"}})",
            hint.empty() ? "." : hint);
      }
      results.push_back(Value::emit(prim::Opaque{}, tracing.inputs(), *result.type));
    }
  }
  operation.body = tracing.finish(results);
  return operation;
}

void GraphBuilder::add_node(const NodeSpec& spec) {
  std::unordered_set<std::string_view> names;
  for (const ResultSpec& result : spec.results) {
    check_new_name(result.name);
    if (spec.results.size() > 1 && !names.insert(result.name).second) {
      throw InputError("two results are named '{}'; rename one", result.name);
    }
  }
  const Resolution resolution = spec.fallback_reason.empty() ? registry_.resolve(spec.op, spec.arguments)
                                                             : Resolution{spec.op, nullptr};
  std::vector<Argument> arguments = normal_arguments(spec.arguments, resolution.definition);
  Node node{nullptr, {}, {}, spec.module};
  std::string key = resolution.name + '\n' + spec.fallback_reason;
  for (Argument& argument : arguments) {
    number_slots(argument.value, node.inputs);
    key.append("\n").append(argument.name).append("=").append(to_string(argument.value));
  }
  for (const TensorId input : node.inputs) append_type(key, graph_.tensors[input].type);
  for (const ResultSpec& result : spec.results) {
    key += '\n';
    if (result.type) append_type(key, *result.type);
  }

  auto found = operations_.find(key);
  if (found == operations_.end()) {
    auto operation =
        std::make_shared<const Operation>(trace(spec, resolution, std::move(arguments), node.inputs));
    found = operations_.emplace(std::move(key), std::move(operation)).first;
  }
  node.operation = found->second;
  for (int index = 0; index < count(spec.results); ++index) {
    node.outputs.push_back(
        add_tensor(spec.results[index].name, node.body().result_type(index), count(graph_.nodes)));
  }
  graph_.nodes.push_back(std::move(node));
}

void GraphBuilder::add_output(TensorId tensor, int gradient_of) {
  if (gradient_of != kNone) {
    const Tensor& gradient = graph_.tensors[tensor];
    const Tensor& parameter = graph_.tensors[graph_.inputs[gradient_of].tensor];
    if (gradient.type.shape != parameter.type.shape) {
      throw InputError("'{}' has shape {}, so it cannot be the gradient of '{}', which has shape {}",
                       gradient.name, to_string(gradient.type.shape), parameter.name,
                       to_string(parameter.type.shape));
    }
  }
  graph_.outputs.push_back({tensor, gradient_of});
}

}  // namespace dtplan
