#include "app/commands/free_comparison.h"

#include <future>

#include "app/flags/flag_values.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/io/text/escapes.h"
#include "planner/trainers/layout_search.h"

namespace dtplan::app {

void FreeComparison::add_to(CLI::App& command) {
  add_value(command, "--compare", "NAME", effort_,
            "Whether the free search runs beside a trainer's; auto only estimates it for a large job")
      ->transform(CLI::IsMember({"auto", "full", "none"}, CLI::ignore_case));
}

void FreeComparison::note(const std::function<Plan()>& plan_freely) {
  has_run_ = true;
  try {
    const Plan free = plan_freely();
    best_ = {free.mesh, free.summary.step_time};
    Recipe recipe = free.recipe();
    recipe.balances_microbatches = false;  // As the trainer has it.
    recipe_ = describe(recipe);
  } catch (const Rejection&) {
    best_.reset();
  }
}

void FreeComparison::plan_beside(const Plan& plan, const PlanOptions& options) {
  if (effort_ == "none") return;
  PlanOptions own = options;
  own.cluster = plan.cluster;
  own.recipes.fp8 = plan.recipe().fp8;
  own.recipes.sums_in_half = plan.recipe().sums_in_half;
  own.recipes.is_mixed = plan.recipe().is_mixed;
  own.recipes.expert_imbalance = plan.recipe().expert_imbalance.value_or(own.recipes.expert_imbalance);
  note([&] { return make_plan(plan.source_model(), plan.mesh, without_trainers_limits(own)).plan; });
}

MeshRanking FreeComparison::search_beside(const Model& model, const PlanOptions& options,
                                          MeshSearchOptions search, const std::function<MeshRanking()>& own) {
  // Up to these, the free search takes a second or two.
  constexpr int kFewOps = 8000, kFewGpus = 8;
  if (effort_ == "none") return own();
  PlanOptions free = without_trainers_limits(options);
  search.traces_memory = false;
  if (effort_ == "full" || (count(model.graph.nodes) <= kFewOps && search.gpus <= kFewGpus)) {
    MeshRanking ranking = own();
    note([&] { return search_meshes(model, free, search).best.plan; });
    return ranking;
  }
  has_run_ = is_estimate_ = true;
  free.on_progress = nullptr;
  free.threads = 1;
  auto estimate = std::async(options.threads == 1 ? std::launch::deferred : std::launch::async,
                             [&] { return estimate_best_mesh(model, free, search); });
  MeshRanking ranking = own();
  // Estimates are hopeful, so this is corrected as the trainer's own turned out to need.
  if ((best_ = estimate.get()))
    best_->step_time = std::llround(static_cast<double>(best_->step_time) / ranking.estimate *
                                    static_cast<double>(ranking.best.plan.summary.step_time));
  return ranking;
}

std::string FreeComparison::text(const Plan& plan) const {
  if (!has_run_) return "";
  const double gain =
      best_ ? 1 - static_cast<double>(best_->step_time) / static_cast<double>(plan.summary.step_time) : 0;
  const char* const remedy = is_estimate_ ? "; --compare full plans it" : "";
  if (gain < kStepTie)
    return fmt::format("\nthe free search {} nothing faster{}\n",
                       is_estimate_ ? "is estimated to find" : "finds", remedy);
  return "\n" +
         io::printable(fmt::format("the free search {} {} on {}, {:.1f}% less than {} takes{}{}",
                                   is_estimate_ ? "is estimated at" : "finds", format_time(best_->step_time),
                                   to_string(best_->mesh), 100 * gain, plan.cluster.framework.name,
                                   recipe_.empty() ? "" : ": " + recipe_, remedy)) +
         "\n";
}

io::Json FreeComparison::json() const {
  if (!best_) return {};
  return {{"mesh", io::to_json(best_->mesh)},
          {"step_time_us", to_microseconds(best_->step_time)},
          {"estimated", is_estimate_}};
}

}  // namespace dtplan::app
