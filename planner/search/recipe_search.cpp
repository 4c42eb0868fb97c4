#include "planner/search/recipe_search.h"

#include <cmath>

#include "planner/base/cancellation.h"
#include "planner/base/log.h"
#include "planner/search/memory_limit.h"
#include "planner/search/presets/presets.h"
#include "planner/step/passes/passes.h"

namespace dtplan {

RecipeSearch::RecipeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options,
                           const Deadline& deadline, Terms terms)
    : steps_(&steps), mesh_(mesh), options_(options), deadline_(deadline), terms_(std::move(terms)) {}

solver::SolveOptions RecipeSearch::solve_options() const {
  solver::SolveOptions result;
  result.effort = deadline_.effort(options_.threads, must_find());
  if (options_.on_progress) {
    result.on_progress = [this](const solver::Solution& best) {
      options_.on_progress(best.fits ? fmt::format("searching: best {}, bound {}",
                                                   format_time(std::llround(best.cost)),
                                                   format_time(std::llround(best.lower_bound)))
                                     : "searching for a plan that fits");
    };
  }
  return result;
}

bool RecipeSearch::in_time(const std::function<void()>& work) {
  if (is_out_of_time()) return false;
  const Cancellation cancellation([this] { return deadline_.cancels(must_find()); });
  try {
    work();
  } catch (const Cancelled&) {
    return false;
  }
  return !is_out_of_time();
}

bool RecipeSearch::may_go_on() const {
  return !is_out_of_time() && (!(has_plan() || is_beaten_) || work_ + last_work_ <= terms_.budget.work);
}

RecipeSearch::Trial RecipeSearch::attempt(const Recipe& recipe) {
  const std::string doing = fmt::format("planning {} on {}", describe(recipe), to_string(mesh_));
  logging::debug("{}", doing);
  if (options_.on_progress) options_.on_progress(doing);
  auto planner = std::make_unique<StepPlanner>(steps_->step(recipe), mesh_, options_, terms_.groups);
  // Even the smallest problem may take a deep search of about so much.
  constexpr int64_t kLeastWork = 50'000;

  work_ += last_work_ = std::max(planner->work(), work_ == 0 ? 0 : kLeastWork);
  planner->must_tie_with(fastest_);
  solver::SolveOptions options = solve_options();
  // The objective knows nothing of overlaps across micro-batches.
  const Framework& framework = options_.cluster.framework;
  const bool may_overlap_more =
      recipe.microbatches > 1 && (framework.follows_plan_in(Overlap::updates) ||
                                  (framework.follows_plan_in(Overlap::experts) && recipe.expert_imbalance));
  if (has_plan() && !mesh_.has_pipeline() && !may_overlap_more) {
    // The more of a step is exposed, the further it may lie under its objective.
    const Summary& summary = best_->summary();
    options.cutoff = (1 + kStepTie + 2 * best_->exposed()) *
                     static_cast<double>(std::max(summary.objective, summary.step_time));
  }
  const Nanoseconds to_beat = std::min(fastest_, to_beat_);
  planner->search(options, to_beat != INT64_MAX ? std::optional(to_beat) : std::nullopt);
  is_beaten_ = is_beaten_ || planner->is_beaten();
  if (floors_) floors_->learn(*planner);
  const std::optional<Summary>& first = planner->first_summary();
  const Trial trial{planner->fits() || planner->is_beaten(), planner->is_short_of_memory(),
                    planner->least_memory(),
                    planner->fits() ? std::optional(planner->fastest())
                    : first         ? std::optional(first->step_time)
                                    : std::nullopt};
  if (is_persisting_ && planner->fits() && has_hope(*planner)) {
    planner->refine(solve_options());
    planner->break_ties(solve_options().effort);
  }
  enter(std::move(planner));
  return trial;
}

bool RecipeSearch::has_hope(const StepPlanner& planner) const {
  return planner.fits() &&
         (1 - planner.exposed()) * static_cast<double>(planner.fastest()) < static_cast<double>(fastest_);
}

void RecipeSearch::enter(std::unique_ptr<StepPlanner> planner) {
  // Each holds its tables, and takes about as long to refine as to plan.
  constexpr int kMaxRunnersUp = 3;
  if (planner->fits()) fastest_ = std::min(fastest_, planner->fastest());
  if (is_preferred(*planner)) std::swap(best_, planner);
  if (!planner || !has_hope(*planner) || (kMaxRunnersUp + 1) * planner->work() > terms_.budget.work) return;
  runners_up_.push_back(std::move(planner));
  std::ranges::stable_sort(runners_up_, {}, &StepPlanner::fastest);
  if (count(runners_up_) > kMaxRunnersUp) runners_up_.pop_back();
}

/// Recipes tie as plans do: one that recomputes all blocks alike is preferred, and then the leaner.
bool RecipeSearch::is_preferred(const StepPlanner& planner) const {
  if (!has_plan()) return !best_ || planner.fits() || planner.least_memory() < best_->least_memory();
  if (!planner.fits()) return false;
  const double per_byte = value_of_memory(best_->summary());
  const auto rank = [&](const StepPlanner& one) {
    const auto time = static_cast<double>(one.summary().step_time);
    const int blocks = one.recipe().recomputed_blocks;
    return std::tuple(time > (1 + kStepTie) * static_cast<double>(fastest_),
                      blocks > 0 && blocks < steps_->blocks(),
                      time + per_byte * static_cast<double>(one.summary().device_memory_bytes()));
  };
  return rank(planner) < rank(*best_);
}

/// These are tried whatever the limit, so the least memory that a failure names is enough when it is given.
void RecipeSearch::try_leanest(const std::vector<Recipe>& recipes) {
  if (recipes.size() == 1 && best_ && best_->recipe() == recipes[0]) return;
  best_.reset();
  for (const Recipe& recipe : recipes) {
    if (attempt(recipe).fits) return;
  }
}

void RecipeSearch::screen(std::optional<Nanoseconds> to_beat) {
  to_beat_ = to_beat.value_or(INT64_MAX);
  is_cut_short_ = !in_time([&] { mesh_.has_pipeline() ? try_pipelines() : try_recipes(); });
  terms_.must_find = false;
}

void RecipeSearch::screen_further(int64_t work) {
  terms_.budget.work = work_ + std::max(work, mesh_.has_pipeline() ? last_work_ : 0);
  if (!is_cut_short_) screen();
}

/// Each plan corrects the estimates: one that needed more memory lessens the room that they count on, and the
/// others give ratios of simulated to estimated time. It goes on while a proposal would win at the least of
/// them.
void RecipeSearch::try_pipelines() {
  // The least by which the room shrinks, so that the next proposal differs; and how far the estimates of
  // memory may be too high.
  constexpr double kShrink = 0.93, kDoubt = 1.25;
  // The least that a simulated step has been seen to be of its estimate.
  constexpr double kLeastRatio = 0.92;
  constexpr int kMaxFailures = 4, kMaxPlans = 16, kFewOps = 5000;
  if (!pipelines_) pipelines_.emplace(*steps_, mesh_, options_);
  const bool is_cheap = count(steps_->source().nodes) < kFewOps;
  bool has_doubted = false;
  for (int failures = 0; count(ratios_) < kMaxPlans && failures < kMaxFailures && may_go_on();) {
    const std::optional<PipelineRecipes::Proposal> next = pipelines_->next();
    if (!next && work_ == 0 && !std::exchange(has_doubted, true)) {
      pipelines_->scale_room(kDoubt);
      continue;
    }
    // Where plans are cheap, the estimates are not trusted to tell near ones apart.
    double bias = ratios_.empty() ? 1 : std::ranges::min(ratios_);
    if (is_cheap) bias = std::min(bias, kLeastRatio);
    if (!next || ((has_plan() || is_beaten_) && bias * next->step_time * (1 + terms_.budget.least_gain) >=
                                                    static_cast<double>(std::min(fastest_, to_beat_))))
      break;
    logging::debug("estimated {} in {}", format_time(std::llround(next->step_time)),
                   format_bytes(std::llround(next->bytes)));
    const Trial trial = attempt(next->recipe);
    if (!trial.fits) {
      ++failures;
      const double room = static_cast<double>(expected_limit(options_, mesh_).value_or(0));
      pipelines_->scale_room(
          std::clamp(room / static_cast<double>(trial.least_memory), kShrink * kShrink, kShrink));
      continue;
    }
    ratios_.push_back(static_cast<double>(trial.step.value_or(fastest_)) / std::max(1.0, next->step_time));
    if (trial.is_short_of_memory && ratios_.back() * kShrink > 1) pipelines_->scale_room(kShrink);
  }
  if (has_plan() || is_beaten_ || is_out_of_time()) return;
  std::vector<Recipe> leanest = pipelines_->leanest();
  leanest.resize(std::min<size_t>(leanest.size(), is_cheap ? 4 : 1));
  try_leanest(leanest);
}

void RecipeSearch::try_recipes() {
  // After so many recipes that do not fit, check that the leanest does before planning those in between.
  constexpr int kFailuresBeforeFitCheck = 3;
  if (!floors_) floors_.emplace(*steps_, mesh_, options_);
  if (terms_.starts_from_estimate && work_ == 0 && steps_->divisible_batch() > 1 &&
      (!options_.recipes.microbatches || !options_.recipes.recompute)) {
    if (const auto first = PipelineRecipes(*steps_, mesh_, options_).next()) attempt(first->recipe);
  }
  for (int failures = 0; may_go_on();) {
    const double to_beat = static_cast<double>(std::min(fastest_, to_beat_)) / (1 + terms_.budget.least_gain);
    const std::optional<Recipe> next =
        floors_->next(std::min(fastest_, to_beat_) == INT64_MAX ? INFINITY : to_beat);
    if (!next) {
      is_beaten_ = to_beat_ != INT64_MAX;
      break;
    }
    if (attempt(*next).fits || has_plan() || is_beaten_ || is_out_of_time()) continue;
    if (++failures < kFailuresBeforeFitCheck && !deadline_.is_up()) continue;
    is_beaten_ = to_beat_ != INT64_MAX;
    if (!is_beaten_) try_leanest(floors_->leanest());
    if (!has_plan()) return;
  }
  if (!has_plan() && !is_beaten_ && !is_out_of_time()) try_leanest(floors_->leanest());
}

/// So many that the heads can be split along the axis that is for them; 1 if that takes none.
int RecipeSearch::useful_key_head_copies() const {
  const auto [queries, keys] = shared_heads(steps_->source());
  const Preset* preset = find_preset(options_.strategy);
  const int samples = static_cast<int>(steps_->divisible_batch() / best_->recipe().microbatches);
  for (int axis = mesh_.axis_count() - 1; axis >= 0 && keys > 0; --axis) {
    const int size = mesh_.size(axis);
    const bool is_for_heads = (preset != nullptr && preset->on(mesh_).tensor_axis == axis) ||
                              samples < mesh_.group_size(axis_bit(axis + 1) - 1);
    if (is_for_heads && size > keys && size % keys == 0 && queries % size == 0 && queries / keys % size != 0)
      return size / static_cast<int>(keys);
  }
  return 1;
}

/// Goes on with the other catalog's recipes, and stays with it if one of them wins.
void RecipeSearch::try_variant(int loss_chunks, int key_head_copies) {
  StepCatalog* const before = std::exchange(steps_, &steps_->variant(loss_chunks, key_head_copies));
  std::optional<RecipeFloors> floors = std::move(floors_);
  std::optional<PipelineRecipes> pipelines = std::move(pipelines_);
  std::vector<double> ratios = std::exchange(ratios_, {});
  floors_.reset();
  pipelines_.reset();
  std::unique_ptr<StepPlanner> leanest = has_plan() ? nullptr : std::move(best_);
  const int64_t spent = std::exchange(work_, 0);
  last_work_ = 0;
  const auto settle = [&] {
    work_ += spent;
    if (leanest && !has_plan() && (!best_ || leanest->least_memory() <= best_->least_memory()))
      best_ = std::move(leanest);
    if (best_->recipe().loss_chunks == loss_chunks && best_->recipe().key_head_copies == key_head_copies)
      return;
    steps_ = before;
    floors_.reset();
    pipelines_.reset();
    if (floors) floors_.emplace(std::move(*floors));
    if (pipelines) pipelines_.emplace(std::move(*pipelines));
    ratios_ = std::move(ratios);
  };
  try {
    mesh_.has_pipeline() ? try_pipelines() : try_recipes();
  } catch (const InputError& error) {
    logging::debug("{}", error.what());
  } catch (const Cancelled&) {
    settle();
    throw;
  }
  settle();
}

/// Each of these two doubles the recipes, and helps only in a corner, so they are tried where the best recipe
/// without them is in that corner.
void RecipeSearch::try_variants() {
  // Eight chunks leave an eighth of the logits. More would save little, and each adds the head's gradient up.
  constexpr int kChunks = 8;
  // With less of the activations in logits, making them again costs more than the room is worth.
  constexpr double kLeastShare = 0.3;
  if (options_.strategy == "random" || options_.strategy == "eager" || options_.is_explicit) return;
  if (!options_.recipes.key_head_copies) {
    if (const int copies = useful_key_head_copies(); copies > 1)
      try_variant(best_->recipe().loss_chunks, copies);
  }
  if (options_.recipes.loss_chunks ||
      (has_plan() && !best_->is_short_of_memory() && !best_->recipe().recomputes()) ||
      !tensor_limit(options_, 0))
    return;
  Recipe deepest = best_->recipe();
  deepest.recompute = deepest.max_recompute();
  if (steps_->share_of_logits(steps_->level_of(deepest)) >= kLeastShare)
    try_variant(kChunks, best_->recipe().key_head_copies);
}

void RecipeSearch::refine_all() {
  try_variants();
  best_->must_tie_with(fastest_);
  best_->refine(solve_options());
  if (has_plan()) fastest_ = std::min(fastest_, best_->fastest());
  for (std::unique_ptr<StepPlanner>& planner : std::exchange(runners_up_, {})) {
    if (!has_hope(*planner) || is_out_of_time()) continue;
    logging::debug("refining {}", describe(planner->recipe()));
    planner->must_tie_with(fastest_);
    planner->refine(solve_options());
    fastest_ = std::min(fastest_, planner->fastest());
    if (is_preferred(*planner)) best_ = std::move(planner);
  }
}

void RecipeSearch::refine() {
  if (best_ && !in_time([&] { refine_all(); })) is_cut_short_ = true;
}

void RecipeSearch::break_ties() {
  if (has_plan() && !in_time([&] { best_->break_ties(solve_options().effort); })) is_cut_short_ = true;
}

void RecipeSearch::persist() {
  // Even a recipe whose floor is a little over the best plan is tried.
  terms_.budget = {-0.02, INT64_MAX};
  to_beat_ = INT64_MAX;
  in_time([&] {
    is_persisting_ = true;
    if (has_plan()) mesh_.has_pipeline() ? try_pipelines() : try_recipes();
    // A fifth of the time is kept, to break the ties of a faster plan.
    solver::SolveOptions options = solve_options();
    std::chrono::steady_clock::time_point& end = options.effort.deadline.value();
    end -= (end - std::chrono::steady_clock::now()) / 5;
    best_->improve(options);
    best_->break_ties(solve_options().effort);
  });
}

PlannedProgram RecipeSearch::finish() {
  if (is_cut_short_ && !has_plan()) deadline_.fail_for_want_of_a_plan();
  PlannedProgram planned = best_->finish();
  planned.plan.is_cut_short = is_cut_short_;
  if (is_cut_short_ || deadline_.is_interrupted()) deadline_.warn_of_early_end();
  return planned;
}

PlannedProgram RecipeSearch::finish_as_draft(const RecipeSearch& full) {
  is_cut_short_ = true;
  PlannedProgram planned = finish();
  Plan& plan = planned.plan;
  const bool is_bounded = full.best_ && full.best_->recipe() == plan.recipe();
  const double bound = is_bounded ? full.best_->lower_bound(plan.memory_limit) : 0;
  plan.summary.lower_bound = std::min<Nanoseconds>(std::llround(bound), plan.summary.objective);
  plan.is_narrowed = is_bounded && full.best_->is_narrowed();
  return planned;
}

}  // namespace dtplan
