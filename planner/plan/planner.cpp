#include "planner/plan/planner.h"

#include <spdlog/spdlog.h>

#include "planner/plan/layouts.h"
#include "planner/plan/recipe_search.h"

namespace dtplan {

PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& options) {
  // Each recipe takes as long to plan as the first, so a small gain is looked for only when time is given.
  constexpr double kQuickTolerance = 0.03;
  model.mesh = mesh;
  warn_of_misfit(options.strategy, model.graph, mesh);
  StepCatalog steps(std::move(model), options.recipes, options.cluster);
  RecipeSearch search(steps, mesh, options, options.time_limit_s ? 0 : kQuickTolerance);
  search.run();
  PlannedProgram planned = search.finish();
  if (options.stop != nullptr && *options.stop) spdlog::warn("interrupted; this is the best plan so far");
  return planned;
}

}  // namespace dtplan
