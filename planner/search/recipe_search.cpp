#include "planner/search/recipe_search.h"

#include <cmath>

#include "planner/base/cancellation.h"
#include "planner/base/log.h"
#include "planner/plan/device_memory.h"
#include "planner/plan/timeline.h"
#include "planner/search/memory_limit.h"
#include "planner/step/passes/recipe.h"

namespace dtplan {

RecipeSearch::RecipeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options,
                           const Deadline& deadline, Terms terms)
    : steps_(steps),
      mesh_(mesh),
      options_(options),
      deadline_(deadline),
      terms_(std::move(terms)),
      costs_(mesh, options.cluster),
      counts_(microbatch_counts()),
      limit_(expected_limit(options, mesh)) {
  const Graph& graph = steps.source();
  const std::optional<OutsideState> state = outside_state(graph, mesh, options);
  if (!state) return;
  for (const int input : trained_inputs(graph)) {
    const TensorType& type = graph.tensors[graph.inputs[input].tensor].type;
    state_ += static_cast<double>(type.bytes()) *
              state_per_parameter({state->is_mixed}, type.dtype, Placement(mesh.axis_count()), mesh);
  }
  state_like_weights_ = state_ / mesh.group_size(state->split_axes);
}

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

double RecipeSearch::all_memory() const {
  return static_cast<double>(limit_.value_or(INT64_MAX)) * mesh_.rank_count() - state_;
}

/// Ascending. Where it can, it keeps to those that leave each rank whole samples or each sample whole ranks.
std::vector<int> RecipeSearch::microbatch_counts() const {
  if (options_.recipes.microbatches) return {*options_.recipes.microbatches};
  const int64_t batch = steps_.divisible_batch();
  std::vector<int> all = {1};
  std::vector<int> even = {1};
  for (int parts = 2; parts <= std::min<int64_t>(batch, kMaxMicrobatches); ++parts) {
    if (batch % parts != 0) continue;
    all.push_back(parts);
    const int64_t samples = batch / parts;
    if (samples % mesh_.rank_count() == 0 || mesh_.rank_count() % samples == 0) even.push_back(parts);
  }
  return even.size() > 2 ? even : all;
}

/// The time of gathering so many bytes over the whole mesh, or of reducing them.
double RecipeSearch::gather_time(double bytes) const {
  const auto whole = static_cast<int64_t>(std::min(bytes, 1e17));
  const Move gather{MoveKind::all_gather, axis_bit(mesh_.axis_count()) - 1};
  return mesh_.rank_count() == 1
             ? 0
             : static_cast<double>(costs_.move_time(gather, whole / mesh_.rank_count(), whole));
}

double RecipeSearch::even_compute(int level) const {
  return compute_share_.value_or(1.0 / mesh_.rank_count()) * steps_.size(level).compute;
}

/// The time to launch the kernels of all micro-batches but one.
double RecipeSearch::launches(int level, int microbatches) const {
  return 1e3 * options_.cluster.gpu.launch_us * (microbatches - 1) * steps_.size(level).ops;
}

/// What a step is slowed by where ranks must share samples.
double RecipeSearch::splitting_cost(int microbatches) const {
  // A rough allowance for the collectives that a split sample needs. It only orders the recipes.
  constexpr double kSplitSampleCost = 1.02;
  return steps_.divisible_batch() < int64_t{microbatches} * mesh_.rank_count() ? kSplitSampleCost : 1;
}

double RecipeSearch::overlapped(double compute, double traffic) const {
  const double slowdown = options_.cluster.gpu.overlap_slowdown;
  return compute + slowdown * traffic + (1 - slowdown) * std::max(0.0, traffic - kHidingShare * compute);
}

/// The better of data parallelism (with as many weights kept whole as fit, and the rest as in FSDP) and
/// tensor parallelism, both optimistic. The memory headroom goes to whole weights or to blocks that are not
/// recomputed, whichever gains more.
RecipeSearch::Estimate RecipeSearch::estimate(int level, int microbatches) const {
  // Rough allowances, not measurements: for tensor parallelism's exposed collectives, and for having no room
  // to prefetch, which takes `kBuffers` of the largest weight. Too high, they hide a good recipe; too low,
  // they waste a plan on a bad one.
  constexpr double kTensorParallelCost = 1.12, kCrampedCost = 1.1, kBuffers = 4;
  const StepSize& size = steps_.size(level);
  const double ranks = mesh_.rank_count();
  const double compute = even_compute(level) + launches(level, microbatches);
  const double left = (all_memory() - size.least_bytes(microbatches, waste_)) / ranks;
  const double whole_copy =
      std::max(1.0, size.weights + (microbatches > 1 ? size.gradients + state_like_weights_ : 0));
  const double once = gather_time(size.weights + size.gradients);
  const double each_time = microbatches * gather_time(2 * size.weights + size.gradients);
  const double kept = std::clamp(left / whole_copy, 0.0, 1.0);
  const double splitting = splitting_cost(microbatches);
  Estimate best{level, microbatches, 0,
                splitting * overlapped(compute, kept * once + (1 - kept) * each_time)};
  const int inner = mesh_.size(mesh_.axis_count() - 1);
  if (kept < 1 && kept * inner >= 1 &&
      lane_of(axis_bit(mesh_.axis_count() - 1), mesh_, options_.cluster) == Lane::node)
    best.time = std::min(best.time, kTensorParallelCost * overlapped(compute, once));

  const double headroom = left - kBuffers * size.largest_weight;
  if (headroom < 0 && kept < 1) best.time *= kCrampedCost;
  if (level == 0 || headroom <= 0 || bytes_to_keep_a_block(level, microbatches) <= 0) return best;
  const double unrecomputed = std::floor(headroom / bytes_to_keep_a_block(level, microbatches));
  const double saving = (even_compute(level) - even_compute(level - 1)) * unrecomputed / steps_.blocks();
  if (const double time = splitting * overlapped(compute - saving, each_time);
      unrecomputed < steps_.blocks() && time < best.time && saving > kStepTie * compute)
    best = {level, microbatches, static_cast<int>(unrecomputed), time};
  return best;
}

double RecipeSearch::bytes_to_keep_a_block(int level, int microbatches) const {
  // Activations do not shard perfectly. Erring high keeps a block too few; erring low wastes a plan that
  // cannot fit.
  constexpr double kUnevenness = 1.1;
  return kUnevenness * waste_ * (steps_.size(level - 1).activations - steps_.size(level).activations) /
         std::max(steps_.blocks(), 1) / microbatches / mesh_.rank_count();
}

Recipe RecipeSearch::recomputing_fewer(Recipe recipe, int blocks) const {
  if (blocks == 0) return recipe;
  recipe.recomputed_blocks -= blocks;
  recipe.others = steps_.recipe(steps_.level_of(recipe) - 1, 1).recompute;
  return recipe;
}

bool RecipeSearch::is_open(int level, int microbatches) const {
  const auto settles = [&](const Trial& trial) {
    const int own = steps_.level_of(trial.recipe);
    const int parts = trial.recipe.microbatches;
    if (!trial.fits && trial.recipe.recomputed_blocks == steps_.recipe(own, 1).recomputed_blocks)
      return own >= level && parts >= microbatches;
    return trial.is_short_of_memory ? own == level && parts == microbatches
                                    : own <= level && parts <= microbatches;
  };
  return std::ranges::none_of(trials_, settles) &&
         steps_.size(level).least_bytes(microbatches, waste_) <= all_memory();
}

std::optional<RecipeSearch::Estimate> RecipeSearch::next_estimate(std::optional<Nanoseconds> to_beat) {
  // Each level is taken to add at least this much compute to the one below.
  constexpr double kMinCostOfALevel = 1.02;
  double wanted = solver::kUnlimited;
  if (has_plan())
    wanted =
        static_cast<double>(std::min(fastest_, to_beat.value_or(INT64_MAX))) / (1 + terms_.budget.least_gain);
  std::optional<Estimate> best;
  for (int level = 0; level < steps_.level_count(); ++level) {
    // Measuring a level means deriving its graph, so that waits until it could matter.
    if (level == levels_seen_) {
      const StepSize& size = steps_.size(level - 1);
      const double least =
          overlapped(kMinCostOfALevel * even_compute(level - 1), gather_time(size.weights + size.gradients));
      const bool has_ample = std::ranges::any_of(trials_, [&](const Trial& trial) {
        return !trial.is_short_of_memory && trial.recipe.microbatches == counts_[0];
      });
      if (has_ample || least >= (best ? best->time : wanted)) break;
      // With no blocks every level gives the same recipe, whose trials would settle only the first level.
      if (steps_.blocks() == 0) break;
      ++levels_seen_;
    }
    for (const int parts : counts_) {
      if (!is_open(level, parts)) continue;
      if (const Estimate own = estimate(level, parts); own.time < (best ? best->time : wanted)) best = own;
    }
  }
  return best;
}

Nanoseconds RecipeSearch::least_compute() const { return std::llround(even_compute(0)); }

std::optional<RecipeSearch::Trial> RecipeSearch::attempt(const Recipe& recipe,
                                                         std::optional<Nanoseconds> to_beat, bool refines) {
  const std::string doing = fmt::format("planning {} on {}", describe(recipe), to_string(mesh_));
  logging::debug("{}", doing);
  if (options_.on_progress) options_.on_progress(doing);
  auto planner = std::make_unique<StepPlanner>(steps_.step(recipe), mesh_, options_, terms_.groups);
  if (!recipe.pipeline) {
    const int level = steps_.level_of(recipe);
    const double in_one_part =
        static_cast<double>(planner->least_compute()) / splitting_cost(recipe.microbatches) -
        launches(level, recipe.microbatches);
    const double share = std::max(in_one_part / steps_.size(level).compute, 1.0 / mesh_.rank_count());
    compute_share_ = std::min(share, compute_share_.value_or(share));
  }
  // More micro-batches than needed would overstate it.
  if (to_beat && trials_.empty() && recipe.microbatches == counts_[0] && least_compute() > *to_beat)
    return std::nullopt;
  planner->must_tie_with(fastest_);
  planner->search(solve_options(), has_plan() ? std::optional(fastest_) : std::nullopt);
  if (refines && planner->fits()) planner->refine(solve_options());
  const Trial trial = trials_.emplace_back(Trial{recipe, planner->fits() || planner->is_beaten(),
                                                 planner->is_short_of_memory(), planner->least_memory()});
  if (planner->fits()) fastest_ = std::min(fastest_, planner->fastest());
  if (!is_preferred(*planner)) return trial;
  best_ = std::move(planner);
  if (is_persisting_) {
    best_->refine(solve_options());
    fastest_ = std::min(fastest_, best_->fastest());
    best_->break_ties(solve_options().effort);
  }
  return trial;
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
                      blocks > 0 && blocks < steps_.blocks(),
                      time + per_byte * static_cast<double>(one.summary().device_memory_bytes()));
  };
  return rank(planner) < rank(*best_);
}

/// These are tried whatever the limit, so the least memory that a failure names is enough when it is given.
void RecipeSearch::try_last_resorts() {
  best_.reset();
  const bool can_split = counts_.size() > 1 && steps_.can_split(counts_.back());
  if (can_split && attempt(steps_.recipe(steps_.level_count() - 1, counts_.back()))->fits) return;
  attempt(steps_.recipe(steps_.level_count() - 1, counts_.front()));
}

void RecipeSearch::screen(std::optional<Nanoseconds> to_beat) {
  is_cut_short_ = !in_time([&] { try_recipes(to_beat); });
  terms_.must_find = false;
}

/// Each plan corrects the estimates: one that needed more memory lessens the room that they count on, and one
/// that had enough gives the ratio of simulated to estimated time.
void RecipeSearch::try_pipelines() {
  // The least by which the room shrinks, so that the next proposal differs; and how far the estimates of
  // memory may be too high.
  constexpr double kShrink = 0.93, kDoubt = 1.25;
  constexpr int kMaxFailures = 4;
  if (!pipelines_) pipelines_.emplace(steps_, mesh_, options_);
  double bias = 1;
  bool has_doubted = false;
  for (int plans = 0, failures = 0;
       plans < terms_.budget.max_plans && failures < kMaxFailures && !is_out_of_time();) {
    const std::optional<PipelineRecipes::Proposal> next = pipelines_->next();
    if (!next && trials_.empty() && !std::exchange(has_doubted, true)) {
      pipelines_->scale_room(kDoubt);
      continue;
    }
    if (!next || bias * next->step_time * (1 + terms_.budget.least_gain) >= static_cast<double>(fastest_))
      break;
    logging::debug("estimated {} in {}", format_time(std::llround(next->step_time)),
                   format_bytes(std::llround(next->bytes)));
    const Trial trial = attempt(next->recipe).value();
    ++(trial.fits ? plans : failures);
    const double ratio = static_cast<double>(fastest_) / std::max(1.0, next->step_time);
    if (!trial.fits) {
      const double room = static_cast<double>(limit_.value_or(0));
      pipelines_->scale_room(
          std::clamp(room / static_cast<double>(trial.least_memory), kShrink * kShrink, kShrink));
    } else if (trial.is_short_of_memory && ratio * kShrink > 1) {
      pipelines_->scale_room(kShrink);
    } else {
      bias = ratio;
    }
  }
  if (has_plan() || is_out_of_time()) return;
  const Recipe leanest = pipelines_->leanest();
  if (best_ && best_->recipe() == leanest) return;
  best_.reset();
  attempt(leanest);
}

void RecipeSearch::try_recipes(std::optional<Nanoseconds> to_beat) {
  if (mesh_.has_pipeline()) return try_pipelines();
  // After so many recipes that do not fit, check that the leanest does before planning those in between.
  constexpr int kFailuresBeforeFitCheck = 2;
  int plans = 0;
  const bool has_choice = counts_.size() > 1 || steps_.level_count() > 1;
  while (has_choice && plans < terms_.budget.max_plans && !is_out_of_time()) {
    const std::optional<Estimate> next = next_estimate(to_beat);
    if (!next) break;
    const auto [level, parts, unrecomputed, time] = *next;
    if (parts > counts_[0] && !steps_.can_split(parts)) {
      std::erase_if(counts_, [&](int other) { return other % next->microbatches == 0; });
      continue;
    }
    const std::optional<Trial> tried =
        attempt(recomputing_fewer(steps_.recipe(level, parts), unrecomputed), to_beat);
    if (!tried) return;
    const Trial& trial = *tried;
    plans += trial.fits ? 1 : 0;
    if (trial.fits) continue;
    if (is_out_of_time()) return;
    const StepSize& size = steps_.size(level);
    const double in_unrecomputed = unrecomputed == 0 ? 0 : unrecomputed * bytes_to_keep_a_block(level, parts);
    const double needed =
        (static_cast<double>(trial.least_memory) - in_unrecomputed) * mesh_.rank_count() - state_;
    waste_ =
        std::max(waste_, (needed - size.least_bytes(parts, 0)) * parts / std::max(size.activations, 1.0));
    if (has_plan() || (count(trials_) < kFailuresBeforeFitCheck && !deadline_.is_up())) continue;
    try_last_resorts();
    if (!has_plan()) return;
  }
  if (!has_plan() && !is_out_of_time()) try_last_resorts();
}

std::pair<int, double> RecipeSearch::room_beside(const Summary& summary, double per_block) const {
  if (per_block <= 0) return {0, 0};
  const int level = steps_.level_of(best_->recipe());
  // Gathered weights that are kept only because there is room give way too.
  const int64_t left = tensor_limit(options_, summary.overhead(Overhead::nccl)).value_or(INT64_MAX / 2) -
                       summary.tensor_bytes() + summary.memory[static_cast<size_t>(MemoryKind::buffers)] / 2;
  const auto unrecomputed = static_cast<int>(
      std::min<double>(static_cast<double>(left) / per_block, best_->recipe().recomputed_blocks - 1));
  if (unrecomputed < 1) return {0, 0};
  return {unrecomputed,
          (1 - steps_.size(level - 1).compute / steps_.size(level).compute) * unrecomputed / steps_.blocks()};
}

/// Spends the memory that is left over on recomputing less in the last blocks.
void RecipeSearch::recompute_fewer_blocks() {
  // Each try is a whole plan. One that fails doubles the estimate of a block's bytes for the next.
  constexpr int kMaxTries = 2;
  double per_block = bytes_to_keep_a_block(steps_.level_of(best_->recipe()), best_->recipe().microbatches);
  for (int tries = 0; tries < kMaxTries && !is_out_of_time(); ++tries) {
    const auto [unrecomputed, gain] = room_beside(best_->summary(), per_block);
    if (unrecomputed == 0 || gain < terms_.budget.least_gain / 2) return;
    const Recipe recipe = recomputing_fewer(best_->recipe(), unrecomputed);
    attempt(recipe);
    if (best_->recipe() != recipe) per_block *= 2;
  }
}

void RecipeSearch::refine() {
  if (best_ && !in_time([&] { refine_best(); })) is_cut_short_ = true;
}

void RecipeSearch::break_ties() {
  if (has_plan() && !in_time([&] { best_->break_ties(solve_options().effort); })) is_cut_short_ = true;
}

void RecipeSearch::persist() {
  // Even a recipe whose estimate is a tenth worse than the best plan is tried.
  terms_.budget = {-0.1, 64};
  in_time([&] {
    is_persisting_ = true;
    if (has_plan()) try_recipes(std::nullopt);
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

void RecipeSearch::refine_best() {
  const bool recomputes = has_plan() && !mesh_.has_pipeline() && steps_.level_of(best_->recipe()) > 0;
  if (recomputes) recompute_fewer_blocks();
  best_->must_tie_with(fastest_);
  best_->refine(solve_options());
  if (has_plan()) fastest_ = std::min(fastest_, best_->fastest());
  if (!recomputes || is_out_of_time()) return;
  // The free search spends memory on weights. A preset that leaves some over may do better to spend it on
  // blocks.
  const double per_block =
      bytes_to_keep_a_block(steps_.level_of(best_->recipe()), best_->recipe().microbatches);
  double to_beat =
      (1 - std::max(0.0, terms_.budget.least_gain / 2)) * static_cast<double>(best_->summary().step_time);
  int blocks = 0;
  for (const Summary& rival : best_->rivals()) {
    const auto [unrecomputed, gain] = room_beside(rival, per_block);
    if (const double time = (1 - gain) * static_cast<double>(rival.step_time); time < to_beat) {
      to_beat = time;
      blocks = unrecomputed;
    }
  }
  if (blocks > 0) attempt(recomputing_fewer(best_->recipe(), blocks), std::nullopt, true);
}

}  // namespace dtplan
