#include "planner/search/planner.h"

#include <spdlog/spdlog.h>

#include "planner/search/outside_step.h"
#include "planner/search/recipe_search.h"
#include "planner/strategies/layouts.h"

namespace dtplan {

PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& options) {
  // With a time limit, even a recipe whose estimate is a little worse than the best plan is tried.
  constexpr RecipeSearch::Patience kQuick{0.02, 4}, kThorough{-0.1, 64};
  model.mesh = mesh;
  warn_of_misfit(options.strategy, model.graph, mesh);
  StepCatalog steps(std::move(model), recipes_in_step(options), options.cluster);
  RecipeSearch search(steps, mesh, options, options.time_limit_s ? kThorough : kQuick);
  search.screen();
  search.refine();
  PlannedProgram planned = search.finish();
  if (options.stop != nullptr && *options.stop) spdlog::warn("interrupted; this is the best plan so far");
  return planned;
}

}  // namespace dtplan
