#include "app/commands/free_comparison.h"

#include "app/flags/flag_values.h"
#include "planner/io/hardware/hardware_json.h"
#include "planner/io/text/escapes.h"
#include "planner/trainers/layout_search.h"

namespace dtplan::app {

void FreeComparison::add_to(CLI::App& command) {
  add_value(command, "--compare", "NAME", effort_,
            "Beside a trainer's plan, runs the free search (full), estimates it, or neither; by default by "
            "the job's size")
      ->transform(CLI::IsMember({"auto", "full", "estimate", "none"}, CLI::ignore_case));
}

void FreeComparison::run(const Plan& plan, const PlanOptions& options,
                         const std::optional<MeshSearchOptions>& search) {
  // Up to these, the free search takes two seconds or so.
  constexpr int kFewOps = 8000, kFewGpus = 64;
  if (effort_ == "none") return;
  has_run_ = true;
  Model model = plan.source_model();
  is_estimate_ =
      effort_ == "estimate" ||
      (effort_ == "auto" && (count(model.graph.nodes) > kFewOps || plan.mesh.gpu_count() > kFewGpus));
  PlanOptions own = options;
  own.cluster = plan.cluster;
  own.recipes.fp8 = plan.recipe().fp8;
  own.recipes.sums_in_half = plan.recipe().sums_in_half;
  own.recipes.is_mixed = plan.recipe().is_mixed;
  own = without_trainers_limits(std::move(own));
  try {
    if (is_estimate_) {
      best_ = estimate_best_mesh(with_recipe(plan.step, {}), own,
                                 search.value_or(MeshSearchOptions{plan.mesh.gpu_count()}),
                                 search ? std::nullopt : std::optional(plan.mesh));
      return;
    }
    MeshSearchOptions whole = search.value_or(MeshSearchOptions{});
    whole.traces_memory = false;
    const Plan free = search ? search_meshes(std::move(model), own, whole).best.plan
                             : make_plan(std::move(model), plan.mesh, own).plan;
    best_ = {free.mesh, free.summary.step_time};
    recipe_ = describe(free.recipe());
  } catch (const Rejection&) {
    best_.reset();
  }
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
