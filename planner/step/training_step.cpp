#include "planner/step/training_step.h"

#include "planner/step/passes/fusion.h"
#include "planner/step/passes/optimizer.h"
#include "planner/step/passes/recomputation.h"
#include "planner/step/passes/structure.h"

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

}  // namespace dtplan
