#include "planner/step/passes/rewriter.h"

#include <algorithm>
#include <stdexcept>

namespace dtplan {

Rewriter::Rewriter(const Model& source)
    : source_(source),
      model_{{}, source.mesh, {}, {}, source.assumed_dims, source.rules},
      new_ids_(source.graph.tensors.size(), kNone) {
  Graph& graph = model_.graph;
  graph.microbatches = source.graph.microbatches;
  graph.is_compiled = source.graph.is_compiled;
  graph.holds_update = source.graph.holds_update;
  graph.by_name.reserve(2 * new_ids_.size());
  for (GraphInput input : source.graph.inputs) {
    const TensorId old = input.tensor;
    input.tensor = new_ids_[old] = add_tensor(same_as(old), source.graph.tensors[old].type, kNone);
    graph.inputs.push_back(std::move(input));
  }
}

TensorId Rewriter::add_tensor(const Result& result, TensorType type, int producer) {
  Graph& graph = model_.graph;
  const TensorId id = count(graph.tensors);
  const auto is_reserved = [&](const std::string& name) {
    const auto old = source_.graph.by_name.find(name);
    return old != source_.graph.by_name.end() && old->second != result.like;
  };
  std::string name = result.name;
  for (int copy = 2; is_reserved(name) || !graph.by_name.emplace(name, id).second; ++copy)
    name = fmt::format("{}@{}", result.name, copy);
  graph.tensors.push_back({std::move(name), std::move(type), producer});
  if (const auto pin = source_.tensor_pins.find(result.like); pin != source_.tensor_pins.end())
    model_.tensor_pins[id] = pin->second;
  return id;
}

TensorId Rewriter::use(TensorId old, Phase phase) {
  if (new_ids_[old] != kNone) return new_ids_[old];
  Node view = source_.graph.nodes[source_.graph.tensors[old].producer];
  if (!view.body().is_view()) throw std::logic_error("a pass read a tensor before it made it");
  view.phase = phase;
  copy(view);
  return new_ids_[old];
}

void Rewriter::copy(const Node& old) {
  std::vector<TensorId> inputs;
  for (int slot = 0; slot < count(old.inputs); ++slot)
    inputs.push_back(old.body().reads[slot] ? use(old.inputs[slot], old.phase) : kNone);
  std::vector<Result> results;
  for (const TensorId output : old.outputs) results.push_back(same_as(output));
  const std::vector<TensorId> made =
      add(old.operation, std::move(inputs), results, old.module, old.phase, old.origin);
  for (size_t index = 0; index < made.size(); ++index) bind(old.outputs[index], made[index]);
}

std::vector<TensorId> Rewriter::add(std::shared_ptr<const Operation> operation, std::vector<TensorId> inputs,
                                    const std::vector<Result>& results, std::string module, Phase phase,
                                    int origin) {
  std::vector<TensorId> outputs;
  outputs.reserve(results.size());
  for (int index = 0; index < count(results); ++index)
    outputs.push_back(add_tensor(results[index], operation->body.result_type(index), count(graph().nodes)));
  // Only the type of an unread slot matters, and the body has that.
  const int first_read = operation->body.first_read_slot();
  std::ranges::replace(inputs, kNone, first_read < 0 ? 0 : TensorId{inputs[first_read]});
  model_.graph.nodes.push_back({std::move(operation), std::move(inputs), outputs, std::move(module), phase,
                                Autograd::tracked, origin});
  return outputs;
}

int Rewriter::add_input(const std::string& name, TensorType type, InputKind kind) {
  model_.graph.inputs.push_back({add_tensor({name}, std::move(type), kNone), kind, ""});
  return count(graph().inputs) - 1;
}

void Rewriter::add_output(GraphOutput output, const PlacementText* pin) {
  if (pin != nullptr) model_.output_pins[count(graph().outputs)] = *pin;
  model_.graph.outputs.push_back(std::move(output));
}

void Rewriter::copy_outputs() {
  const Phase last = last_phase();
  for (int index = 0; index < count(source_.graph.outputs); ++index) {
    GraphOutput output = source_.graph.outputs[index];
    output.tensor = use(output.tensor, last);
    add_output(std::move(output), source_.output_pin(index));
  }
}

std::shared_ptr<const Operation> derived_operation(std::string name, Body body, OpKind kind) {
  return std::make_shared<const Operation>(Operation{.name = std::move(name),
                                                     .arguments = {},
                                                     .body = std::move(body),
                                                     .fallback_reason = "",
                                                     .traits = {kind}});
}

std::shared_ptr<const Operation> with_body(const Operation& operation, Body body) {
  auto changed = std::make_shared<Operation>(operation);
  changed->body = std::move(body);
  return changed;
}

}  // namespace dtplan
