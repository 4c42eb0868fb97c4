#pragma once

#include <memory>

#include "planner/plan/step_planner.h"
#include "planner/step/step_catalog.h"

namespace dtplan {

/// Chooses what PlanOptions::recipes leaves open. It climbs from the recipe that computes least to those that
/// need less memory, and passes over any that a bound on its memory or its time rules out.
class RecipeSearch {
 public:
  /// The arguments must outlive this. A recipe is not tried for a gain of less than the share `tolerance`.
  RecipeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options, double tolerance);

  /// Recipes that cannot be faster than `to_beat` are not tried once one fits.
  void run(std::optional<Nanoseconds> to_beat = {});
  /// The fastest that fits; if none does, the one that needs the least memory.
  const StepPlanner& best() const { return *best_; }
  PlannedProgram finish() { return best_->finish(*solve_options_); }

 private:
  struct Trial {
    bool fits, is_short_of_memory;
    Nanoseconds time;
    int64_t least_memory;
  };

  Trial attempt(const Recipe& recipe);
  void climb(int level, const std::vector<int>& counts);
  void try_last_resorts(const std::vector<int>& counts);
  void spare_some_blocks();
  bool is_worth_trying(int level) const;
  std::vector<int> microbatch_counts() const;

  StepCatalog& steps_;
  const Mesh& mesh_;
  const PlanOptions& options_;
  double tolerance_;
  std::chrono::steady_clock::time_point start_;
  std::optional<solver::SolveOptions> solve_options_;
  std::optional<Nanoseconds> to_beat_;
  std::unique_ptr<StepPlanner> best_;
  std::vector<std::pair<Recipe, Trial>> trials_;
  /// The least that a rank's compute has been, as a share of the whole step's on one GPU.
  double compute_share_ = 1;
  int ample_count_ = INT32_MAX;  ///< With this many micro-batches a plan had memory to spare.
  bool is_hopeless_ = false;
};

}  // namespace dtplan
