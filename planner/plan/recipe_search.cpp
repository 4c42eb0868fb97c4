#include "planner/plan/recipe_search.h"

#include <spdlog/spdlog.h>

#include <cmath>

#include "planner/step/recipe_text.h"

namespace dtplan {
namespace {

solver::SolveOptions solve_options_for(const PlanOptions& options,
                                       std::chrono::steady_clock::time_point start) {
  solver::SolveOptions result;
  if (options.memory_limit) result.memory_limit = static_cast<double>(*options.memory_limit);
  result.effort.threads = options.threads;
  result.effort.stop = options.stop;
  if (options.time_limit_s) {
    // What follows the search takes about as long as what came before it. Half as much again is kept in hand.
    constexpr double kLongest = 1e9;
    const std::chrono::duration<double> limit(std::min(*options.time_limit_s, kLongest));
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    result.effort.deadline =
        start + std::chrono::duration_cast<std::chrono::nanoseconds>(limit - 1.5 * spent);
  }
  if (options.on_progress) {
    result.on_progress = [&options](const solver::Solution& best) {
      options.on_progress(best.fits ? fmt::format("searching: best {}, bound {}",
                                                  format_time(std::llround(best.cost)),
                                                  format_time(std::llround(best.lower_bound)))
                                    : "searching for a plan that fits");
    };
  }
  return result;
}

}  // namespace

RecipeSearch::RecipeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options, double tolerance)
    : steps_(steps),
      mesh_(mesh),
      options_(options),
      tolerance_(tolerance),
      start_(options.start.value_or(std::chrono::steady_clock::now())) {}

RecipeSearch::Trial RecipeSearch::attempt(const Recipe& recipe) {
  if (const auto known = std::ranges::find(trials_, recipe, &std::pair<Recipe, Trial>::first);
      known != trials_.end())
    return known->second;
  const std::string doing = fmt::format("planning {} on {}", describe(recipe), to_string(mesh_));
  spdlog::debug("{}", doing);
  if (options_.on_progress) options_.on_progress(doing);
  auto planner = std::make_unique<StepPlanner>(steps_.blank(recipe, mesh_), options_);
  if (!solve_options_) solve_options_ = solve_options_for(options_, start_);
  std::optional<Nanoseconds> to_beat = to_beat_;
  if (best_ && best_->fits()) to_beat = std::min(best_->summary().step_time, to_beat.value_or(INT64_MAX));
  planner->search(*solve_options_, to_beat);

  const Trial trial{planner->fits(), planner->is_short_of_memory(),
                    planner->fits() ? planner->summary().step_time : INT64_MAX, planner->least_memory()};
  trials_.emplace_back(recipe, trial);
  compute_share_ = std::min(compute_share_, static_cast<double>(planner->least_compute()) /
                                                steps_.size(steps_.level_of(recipe)).compute);
  if (!best_ || (best_->fits() ? trial.time < best_->summary().step_time
                               : trial.fits || trial.least_memory < best_->least_memory())) {
    best_ = std::move(planner);
  }
  return trial;
}

/// Ascending. Where it can, it keeps to those that leave each rank whole samples or each sample whole ranks.
std::vector<int> RecipeSearch::microbatch_counts() const {
  if (options_.recipes.microbatches) return {*options_.recipes.microbatches};
  const int64_t batch = steps_.divisible_batch();
  std::vector<int> all = {1};
  std::vector<int> even = {1};
  for (int parts = 2; parts <= std::min<int64_t>(batch, kMostMicrobatches); ++parts) {
    if (batch % parts != 0) continue;
    all.push_back(parts);
    const int64_t samples = batch / parts;
    if (samples % mesh_.rank_count() == 0 || mesh_.rank_count() % samples == 0) even.push_back(parts);
  }
  return even.size() > 2 ? even : all;
}

bool RecipeSearch::is_worth_trying(int level) const {
  if (!best_ || !best_->fits()) return !is_hopeless_;
  const double least_time = compute_share_ * steps_.size(level).compute;
  const Nanoseconds time = std::min(best_->summary().step_time, to_beat_.value_or(INT64_MAX));
  return (1 + tolerance_) * least_time < static_cast<double>(time) &&
         !solve_options_->effort.is_out_of_time();
}

void RecipeSearch::climb(int level, const std::vector<int>& counts) {
  constexpr int kFailuresBeforeDoubt = 2;
  const auto limit = static_cast<double>(options_.memory_limit.value_or(INT64_MAX)) * mesh_.rank_count();
  double waste = 1;  // How much more the activations took than an even share, when last they did not fit.
  Nanoseconds previous = INT64_MAX;
  for (const int parts : counts) {
    if (parts >= ample_count_ || !is_worth_trying(level)) return;
    const StepSize& size = steps_.size(level);
    if (size.least_bytes(parts, waste) > limit) continue;
    if (parts > 1 && !options_.recipes.microbatches && !steps_.can_split(parts)) continue;
    const Trial trial = attempt(steps_.recipe(level, parts));
    if (!trial.is_short_of_memory) ample_count_ = parts;
    if (trial.fits && trial.time >= previous) return;
    previous = trial.time;
    if (trial.fits) continue;
    const double needed = static_cast<double>(trial.least_memory) * mesh_.rank_count();
    waste = std::max(waste, (needed - size.least_bytes(parts, 0)) * parts / std::max(size.activations, 1.0));
    if (!best_->fits() && count(trials_) >= kFailuresBeforeDoubt) try_last_resorts(counts);
  }
}

/// These are tried whatever the limit, so the least memory that a failure names is enough when it is given.
void RecipeSearch::try_last_resorts(const std::vector<int>& counts) {
  best_.reset();
  for (const int parts : {counts.back(), counts.front()}) {
    if (parts > 1 && !options_.recipes.microbatches && !steps_.can_split(parts)) continue;
    const Recipe recipe = steps_.recipe(steps_.level_count() - 1, parts);
    if (!best_) std::erase_if(trials_, [&](const auto& trial) { return trial.first == recipe; });
    if (attempt(recipe).fits) return;
  }
  is_hopeless_ = true;
}

/// Spends the memory that is left over on recomputing less in the last blocks.
void RecipeSearch::spare_some_blocks() {
  constexpr int kMostTries = 3;
  constexpr double kUnevenness = 1.1;
  const int level = steps_.level_of(best_->recipe());
  double per_block = kUnevenness * (steps_.size(level - 1).activations - steps_.size(level).activations) /
                     steps_.blocks() / best_->recipe().microbatches / mesh_.rank_count();
  for (int tries = 0; tries < kMostTries && per_block > 0 && !solve_options_->effort.is_out_of_time();
       ++tries) {
    // Gathered weights that are kept only because there is room give way too.
    const Summary& summary = best_->summary();
    const auto left =
        static_cast<double>(options_.memory_limit.value_or(INT64_MAX / 2) - summary.peak_memory_bytes +
                            summary.memory[static_cast<size_t>(MemoryKind::buffers)] / 2);
    Recipe recipe = best_->recipe();
    const auto spared = static_cast<int>(std::min<double>(left / per_block, recipe.recomputed_blocks - 1));
    const double gain =
        (steps_.size(level).compute - steps_.size(level - 1).compute) / steps_.size(level).compute;
    if (spared < 1 || gain * spared / steps_.blocks() < tolerance_ / kMostTries) return;
    recipe.recomputed_blocks -= spared;
    recipe.others = steps_.recipe(level - 1, 1).recompute;
    attempt(recipe);
    if (best_->recipe() != recipe) per_block *= 2;
  }
}

void RecipeSearch::run(std::optional<Nanoseconds> to_beat) {
  to_beat_ = to_beat;
  const std::vector<int> counts = microbatch_counts();
  if (counts.size() == 1 && steps_.level_count() == 1) {
    attempt(steps_.recipe(0, counts[0]));
    return;
  }
  for (int level = 0; level < steps_.level_count() && ample_count_ > counts[0]; ++level) {
    if (level > 0 && !is_worth_trying(level - 1)) break;
    climb(level, counts);
  }
  if (!is_hopeless_ && !(best_ && best_->fits())) try_last_resorts(counts);
  const int level = steps_.level_of(best_->recipe());
  if (best_->fits() && level > 0 && is_worth_trying(level - 1)) spare_some_blocks();
}

}  // namespace dtplan
