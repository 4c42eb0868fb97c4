#include "planner/search/outside_step.h"

namespace dtplan {

RecipeOptions recipes_in_step(const PlanOptions& options) {
  RecipeOptions recipes = options.recipes;
  if (!options.is_for_pytorch) return recipes;
  if (recipes.is_fused) throw InputError("--target torch runs ops one by one; leave --fused out");
  recipes.optimizer = Optimizer::none;
  return recipes;
}

std::vector<int> state_outside_step(const Graph& graph, const PlanOptions& options) {
  std::vector<int> inputs;
  if (!options.is_for_pytorch || options.recipes.optimizer != Optimizer::adamw) return inputs;
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone) inputs.insert(inputs.end(), 2, output.gradient_of);
  }
  return inputs;
}

int64_t state_bytes_outside_step(const Plan& plan, const PlanOptions& options) {
  const Graph& graph = plan.graph();
  int64_t bytes = 0;
  for (const int input : state_outside_step(graph, options)) {
    const TensorType& type = graph.tensors[graph.inputs[input].tensor].type;
    bytes = checked_add(bytes, local_bytes(type, plan.inputs[input], plan.mesh));
  }
  return bytes;
}

}  // namespace dtplan
