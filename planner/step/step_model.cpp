#include "planner/step/step_model.h"

#include "planner/step/fusion.h"
#include "planner/step/optimizer.h"
#include "planner/step/recomputation.h"
#include "planner/step/structure.h"

namespace dtplan {

Model apply_recipe(const Model& source, const Recipe& recipe) {
  MicrobatchModel step = recipe.microbatches > 1
                             ? one_microbatch(source, recipe.microbatches)
                             : MicrobatchModel{source, std::vector<bool>(source.graph.outputs.size())};
  const bool recomputes = recipe.is_fused || recipe.recomputes();
  if (recomputes && has_gradients(source.graph)) step.model = with_recomputation(step.model, recipe);
  if (recipe.is_fused) step.model = with_fused_chains(step.model);
  if (recipe.microbatches == 1 && recipe.optimizer == Optimizer::none) return std::move(step.model);
  return with_sums_and_updates(std::move(step), recipe);
}

Plan blank_plan(Model source, const Recipe& recipe, const Mesh& mesh, const Cluster& cluster) {
  mark_phases(source.graph);
  if (recipe.is_plain()) return {std::move(source), mesh, cluster};
  Plan plan{apply_recipe(source, recipe), mesh, cluster};
  plan.recipe = recipe;
  plan.source = std::make_shared<const Model>(std::move(source));
  return plan;
}

TensorId source_tensor(const Graph& source, std::string name) {
  while (!source.by_name.contains(name)) {
    if (name.find('@') == std::string::npos) return kNone;
    name.resize(name.rfind('@'));
  }
  return source.by_name.at(name);
}

int source_node(const Plan& plan, int node) {
  if (!plan.source) return node;
  const Graph& source = plan.source->graph;
  const TensorId tensor =
      source_tensor(source, plan.graph().tensors[plan.graph().nodes[node].outputs[0]].name);
  return tensor == kNone ? node : source.tensors[tensor].producer;
}

}  // namespace dtplan
