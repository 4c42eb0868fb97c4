#include "planner/search/recipe_floors.h"

#include <cmath>

#include "planner/base/log.h"
#include "planner/search/memory_limit.h"

namespace dtplan {

RecipeFloors::RecipeFloors(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options)
    : steps_(steps),
      mesh_(mesh),
      options_(options),
      costs_(mesh, options.cluster),
      counts_(microbatch_counts()),
      limit_(as_limit(expected_limit(options, mesh))),
      most_room_(as_limit(tensor_limit(options, 0))) {
  const Graph& graph = steps.source();
  const std::optional<OutsideState> state = outside_state(graph, mesh, options);
  for (const int input : state ? trained_inputs(graph) : std::vector<int>{}) {
    const TensorType& type = graph.tensors[graph.inputs[input].tensor].type;
    outside_state_ += static_cast<double>(type.bytes()) *
                      state_per_parameter({state->is_mixed}, type.dtype, Placement(mesh.axis_count()), mesh);
  }
}

/// Ascending. Where it can, it keeps to those that leave each rank whole samples or each sample whole ranks.
std::vector<int> RecipeFloors::microbatch_counts() const {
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

double RecipeFloors::size_at(const Point& point, double StepSize::*figure) const {
  const double own = steps_.size(point.level).*figure;
  if (point.kept == 0) return own;
  return std::lerp(own, steps_.size(point.level - 1).*figure, 1.0 * point.kept / steps_.blocks());
}

double RecipeFloors::compute(const Point& point) const {
  const double launches = 1e3 * options_.cluster.gpu.launch_us * size_at(point, &StepSize::ops);
  return (size_at(point, &StepSize::compute) - launches) / mesh_.rank_count() + launches * point.microbatches;
}

double RecipeFloors::activations(const Point& point) const {
  return size_at(point, &StepSize::activations) / point.microbatches / mesh_.rank_count();
}

double RecipeFloors::lasting(const Point& point) const {
  const StepSize& size = steps_.size(point.level);
  return (size.resident + outside_state_ + (point.microbatches > 1 ? size.gradients : 0)) /
         mesh_.rank_count();
}

double RecipeFloors::floor(const Point& point, double own) const {
  // What the simulation adds to a bound is counted up to this much for any other recipe, since the first and
  // last moves of every step are exposed. It counts in full for one whose activations differ by little.
  constexpr double kAlwaysAdded = 1.01, kLittle = 0.25;
  if (lasting(point) + own > most_room_) return INFINITY;
  double overhead = 0;
  for (const Trial& trial : trials_) {
    const Point& known = trial.point;
    const double theirs = activations(known);
    const bool recomputes_less = std::pair(point.level, -point.kept) < std::pair(known.level, -known.kept);
    if (trial.is_ample && !recomputes_less && point.microbatches >= known.microbatches) return INFINITY;
    if (trial.least_memory && own > 0) {
      const double rest = *trial.least_memory - lasting(known);
      if (lasting(point) + (own < theirs ? rest * own / theirs : rest + own - theirs) > most_room_ ||
          (own >= theirs && point.microbatches == known.microbatches))
        return INFINITY;
    }
    const double saved = own < theirs ? trial.activations * (1 - own / theirs) : theirs - own;
    const double room =
        std::max(trial.searched_limit, limit_) + saved + std::max(0.0, lasting(known) - lasting(point));
    const double bound = std::max(trial.least_compute, trial.proof.bound_within(room, trial.searched_limit));
    // The collectives that go with recomputed ops are taken to be up to twice their share of the compute.
    const double passes = !recomputes_less
                              ? 1
                              : std::max(2.0 / 3, 1 - 2 * (1 - size_at(point, &StepSize::compute) /
                                                                   size_at(known, &StepSize::compute)));
    const double nearness = point.microbatches == known.microbatches
                                ? std::max(0.0, 1 - std::abs(own - theirs) / (kLittle * theirs + 1))
                                : 0;
    const double ratio = std::lerp(std::min({trial.first_ratio, trial.final_ratio, kAlwaysAdded}),
                                   trial.final_ratio, nearness);
    overhead = std::max(overhead, (ratio * bound - compute(known)) * passes *
                                      std::min(1.0, 1.0 * point.microbatches / known.microbatches));
  }
  return compute(point) + overhead;
}

std::optional<std::pair<RecipeFloors::Point, double>> RecipeFloors::best_of(int level, int microbatches,
                                                                            double to_beat) const {
  // The lowest floor lies at the very edge of what may fit, where the cuts know least. So, as in a level
  // method, this takes the leanest point that gives up no more than this share of the possible gain.
  constexpr double kGivenUp = 0.15;
  const auto is_tried = [&](const Point& point) {
    return std::ranges::count(trials_, point, &Trial::point) > 0;
  };
  const Point whole{level, microbatches};
  std::vector<double> floors;
  for (int kept = 0; kept < (level == 0 ? 1 : steps_.blocks()); ++kept)
    floors.push_back(is_tried({level, microbatches, kept}) ? INFINITY : floor({level, microbatches, kept}));
  const double least = std::ranges::min(floors);
  if (least >= to_beat) return std::nullopt;
  if (std::isinf(to_beat) && !is_tried(whole)) return {{whole, least}};
  const double wanted = std::isinf(to_beat) ? least : std::lerp(least, to_beat, kGivenUp);
  const auto first = std::ranges::find_if(floors, [&](double one) { return one <= wanted; });
  // A recipe that treats all blocks alike wins a tie.
  const bool is_whole = floors[0] < std::min(to_beat, (1 + kStepTie) * wanted);
  return {{{level, microbatches, is_whole ? 0 : static_cast<int>(first - floors.begin())}, least}};
}

/// What it would cost to gather again, in each further micro-batch, the weights that cannot stay on a rank
/// even if a node's GPUs share them. It is no floor, and only puts the likelier recipes first.
double RecipeFloors::handicap(const Point& point) const {
  if (mesh_.rank_count() == 1) return 0;
  const StepSize& size = steps_.size(point.level);
  const int last = mesh_.axis_count() - 1;
  const int sharers = lane_of(axis_bit(last), mesh_, options_.cluster) == Lane::node ? mesh_.size(last) : 1;
  const double left = limit_ - lasting(point) - activations(point);
  const double staying = std::clamp(left * sharers / std::max(1.0, size.weights + size.gradients), 0.0, 1.0);
  const auto bytes = static_cast<int64_t>(std::min(2 * size.weights + size.gradients, 1e17));
  const Nanoseconds time =
      costs_.move_time({MoveKind::all_gather, axis_bit(last + 1) - 1}, bytes / mesh_.rank_count(), bytes);
  return (1 - staying) * (point.microbatches - 1) * options_.cluster.gpu.overlap_slowdown *
         static_cast<double>(time);
}

Recipe RecipeFloors::recipe_at(const Point& point) const {
  Recipe recipe = steps_.recipe(point.level, point.microbatches);
  recipe.recomputed_blocks -= point.kept;
  if (point.kept > 0) recipe.others = steps_.recipe(point.level - 1, 1).recompute;
  return recipe;
}

std::optional<Recipe> RecipeFloors::next(double to_beat) {
  if (counts_.size() == 1 && steps_.level_count() == 1)
    return trials_.empty() ? std::optional(steps_.recipe(0, counts_[0])) : std::nullopt;
  std::optional<std::pair<Point, double>> best;
  for (int level = 0; level < steps_.level_count(); ++level) {
    // Measuring a level means deriving its graph, so that waits until it could matter.
    if (level > 0) {
      const double wanted = best ? std::min(to_beat, best->second) : to_beat;
      if (floor({level - 1, counts_[0]}, 0) >= wanted || steps_.blocks() == 0) break;
    }
    // More micro-batches only save memory, and a cut bears best on those with more. So the fewest go first.
    for (const int parts : counts_) {
      std::optional<std::pair<Point, double>> own = best_of(level, parts, to_beat);
      if (!own) continue;
      own->second += handicap(own->first);
      if (!best || own->second < best->second) best = own;
      break;
    }
  }
  if (!best) return std::nullopt;
  const Point point = best->first;
  if (point.microbatches > counts_[0] && !steps_.can_split(point.microbatches)) {
    std::erase_if(counts_, [&](int other) { return other % point.microbatches == 0; });
    return next(to_beat);
  }
  logging::debug("the next recipe's floor is {}", format_time(std::llround(floor(point))));
  return recipe_at(point);
}

void RecipeFloors::learn(const StepPlanner& planner) {
  const Recipe& recipe = planner.recipe();
  const int level = steps_.level_of(recipe);
  const Point point{level, recipe.microbatches, level == 0 ? 0 : steps_.blocks() - recipe.recomputed_blocks};
  Trial& trial = trials_.emplace_back(Trial{point, planner.found().solution, planner.searched_limit(),
                                            static_cast<double>(planner.least_compute()), 0});
  if (counts_.size() == 1 && steps_.level_count() == 1) return;
  trial.proof.choice = {};
  std::ranges::copy(planner.found().lines_of_runs, std::back_inserter(trial.proof.bound_lines));
  trial.activations = activations(point);
  trial.is_ample = planner.fits() && !planner.is_short_of_memory();
  if (const std::optional<Summary>& summary = planner.first_summary()) {
    const double bound = std::max({1.0, trial.least_compute, trial.proof.lower_bound});
    trial.activations =
        std::max(trial.activations,
                 static_cast<double>(summary->memory[static_cast<size_t>(MemoryKind::activations)]));
    trial.first_ratio = static_cast<double>(summary->step_time) / bound;
    // Where much is exposed, refining may take about half of that away.
    constexpr double kMuchExposed = 0.1;
    if (planner.fits() && planner.exposed() > kMuchExposed) trial.first_ratio *= 1 - planner.exposed() / 2;
    trial.final_ratio = planner.fits() ? static_cast<double>(planner.fastest()) / bound : trial.first_ratio;
  }
  if (!planner.fits() && !planner.is_beaten()) {
    trial.least_memory = static_cast<double>(planner.least_memory());
    trial.activations = std::max(trial.activations, *trial.least_memory - lasting(point));
  }
}

std::vector<Recipe> RecipeFloors::leanest() {
  std::vector<Recipe> recipes;
  const int level = steps_.level_count() - 1;
  if (counts_.size() > 1 && steps_.can_split(counts_.back()))
    recipes.push_back(steps_.recipe(level, counts_.back()));
  recipes.push_back(steps_.recipe(level, counts_.front()));
  return recipes;
}

}  // namespace dtplan
