#include "planner/plan/plan.h"

#include <numeric>

#include "planner/step/passes/structure.h"
#include "planner/step/training_step.h"

namespace dtplan {
namespace {

/// The tensor of `source` that one of the step is, or is named after; kNone if there is none.
TensorId source_tensor(const Graph& source, std::string name) {
  while (!source.by_name.contains(name)) {
    if (name.find('@') == std::string::npos) return kNone;
    name.resize(name.rfind('@'));
  }
  return source.by_name.at(name);
}

}  // namespace

int64_t Summary::device_memory_bytes() const {
  return std::accumulate(overheads.begin(), overheads.end(), peak_memory_bytes, checked_add);
}

PlacementText Plan::text(TensorId tensor, const Placement& placement) const {
  return format_placement(placement, graph().tensors[tensor].type.shape, mesh);
}

PlacementText Plan::input_text(int input) const {
  const TensorId tensor = graph().inputs[input].tensor;
  const auto pin = model.tensor_pins.find(tensor);
  if (pin == model.tensor_pins.end()) return text(tensor, inputs[input]);
  return respell_placement(pin->second, graph().tensors[tensor].type, mesh);
}

PlacementText Plan::output_text(int output) const {
  const GraphOutput& own = graph().outputs[output];
  if (const PlacementText* pin = model.output_pin(output))
    return respell_placement(*pin, graph().tensors[own.tensor].type, mesh);
  return own.placed_like() != kNone ? input_text(own.placed_like()) : text(own.tensor, outputs[output]);
}

Plan blank_plan(Model source, const Recipe& recipe, const Mesh& mesh, const Cluster& cluster) {
  mark_phases(source.graph);
  if (recipe.is_plain()) return {std::move(source), mesh, cluster};
  Plan plan{apply_recipe(source, recipe), mesh, cluster};
  plan.recipe = recipe;
  plan.source = std::make_shared<const Model>(std::move(source));
  return plan;
}

int source_node(const Plan& plan, int node) {
  if (!plan.source) return node;
  const Graph& source = plan.source->graph;
  const TensorId tensor =
      source_tensor(source, plan.graph().tensors[plan.graph().nodes[node].outputs[0]].name);
  return tensor == kNone ? node : source.tensors[tensor].producer;
}

}  // namespace dtplan
