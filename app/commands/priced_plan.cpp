#include "app/commands/priced_plan.h"

#include <algorithm>

#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/io/documents.h"
#include "planner/plan/verify.h"

namespace dtplan::app {

PricedPlan open_priced(const std::string& path, int threads, ProgressLine& progress) {
  io::Document document = io::open_plan(path);
  Plan& plan = std::get<Plan>(document.contents);
  Summary recorded = plan.summary;
  Program program = io::in_file(path, [&] { return reprice(plan); });
  if (recorded.overheads == Overheads{}) recorded.overheads = plan.summary.overheads;  // As in 0.1.0's plans.
  if (recorded != plan.summary)
    logging::warn("{} records other costs than this dtplan gives it; these are this dtplan's", path);

  PlanOptions options{plan.cluster, plan.memory_limit, plan.strategy, plan.seed, threads};
  options.is_explicit = plan.is_explicit;
  options.fits_gpu = plan.fits_gpu;
  options.on_progress = [&progress](const std::string& doing) { progress.show(doing); };
  const auto given = [&](std::string_view flag) -> std::string {
    const auto option = std::ranges::find(document.origin.options, flag, &io::Origin::Option::flag);
    return option == document.origin.options.end() ? "auto" : lowercase(option->value.value_or(""));
  };
  options.is_for_pytorch = given("--target") == "torch";
  // What the user left to the planner is the planner's again.
  const auto was_fixed = [&](std::string_view flag) {
    return options.is_for_pytorch || given(flag) != "auto";
  };
  const Recipe& recipe = plan.recipe();
  options.recipes = {recipe.optimizer, recipe.is_mixed, recipe.is_fused, {}, {}};
  if (plan.outside_state) {
    options.is_optimizer_outside = true;
    options.recipes.optimizer = Optimizer::adamw;
    options.recipes.is_mixed = plan.outside_state->is_mixed;
  }
  if (was_fixed("--microbatches")) options.recipes.microbatches = recipe.microbatches;
  if (was_fixed("--recompute")) options.recipes.recompute = recipe.max_recompute();
  return {{std::move(plan), std::move(program)}, std::move(options)};
}

}  // namespace dtplan::app
