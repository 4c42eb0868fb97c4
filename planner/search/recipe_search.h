#pragma once

#include <memory>

#include "planner/search/step_catalog.h"
#include "planner/search/step_planner.h"

namespace dtplan {

/// Chooses what PlanOptions::recipes leaves open. Planning one recipe takes as long as planning a graph, so
/// it takes them in the order of a rough estimate, and passes over those that cannot fit or hardly could win.
class RecipeSearch {
 public:
  struct Patience {
    double least_gain;  ///< As a share of the step time.
    int most_plans;     ///< Of those that fit.
  };

  /// The arguments must outlive this.
  RecipeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options, Patience patience);

  /// Once one fits, no recipe is tried that is not likely to be faster than `to_beat`. None is at all if
  /// least_compute() is no less than that.
  void screen(std::optional<Nanoseconds> to_beat = {});
  bool is_pruned() const { return !best_; }
  /// A bound on the step time under any of the recipes.
  Nanoseconds least_compute() const;
  /// Takes trouble over the best recipe, and over how many of its blocks are recomputed.
  void refine();
  /// The fastest that fits; if none does, the one that needs the least memory.
  const StepPlanner& best() const { return *best_; }
  PlannedProgram finish() { return best_->finish(*solve_options_); }

 private:
  struct Trial {
    Recipe recipe;
    bool fits, is_short_of_memory;
    int64_t least_memory;
  };
  struct Prospect {
    int level, microbatches;
    int spared;  ///< Blocks that are at the level below.
    double time;
  };

  bool has_plan() const { return best_ && best_->fits(); }
  bool is_out_of_time() const { return solve_options_ && solve_options_->effort.is_out_of_time(); }
  double all_memory() const;
  std::vector<int> microbatch_counts() const;
  double passing(double bytes) const;
  double even_compute(int level) const;
  double launches(int level, int microbatches) const;
  double splitting_cost(int microbatches) const;
  double overlapped(double compute, double traffic) const;
  Prospect prospect(int level, int microbatches) const;
  double bytes_to_spare_a_block(int level, int microbatches) const;
  Recipe sparing(Recipe recipe, int blocks) const;
  bool is_open(int level, int microbatches) const;
  std::optional<Prospect> next_prospect(std::optional<Nanoseconds> to_beat);
  /// Nothing if a bound shows that no recipe beats `to_beat`.
  std::optional<Trial> attempt(const Recipe& recipe, std::optional<Nanoseconds> to_beat = {},
                               bool refines = false);
  void try_last_resorts();
  /// How many more of the best recipe's blocks fit beside a plan, and the share of its time that that saves.
  std::pair<int, double> room_beside(const Summary& summary, double per_block) const;
  void spare_some_blocks();

  StepCatalog& steps_;
  const Mesh& mesh_;
  const PlanOptions& options_;
  Patience patience_;
  std::chrono::steady_clock::time_point start_;
  CostModel costs_;
  std::vector<int> counts_;
  std::optional<solver::SolveOptions> solve_options_;
  std::unique_ptr<StepPlanner> best_;
  std::vector<Trial> trials_;
  int levels_seen_ = 1;
  /// The least that a rank's compute has been, as a share of the whole step's on one GPU.
  std::optional<double> compute_share_;
  /// How much more than an even share the activations took, when they did not fit.
  double waste_ = 1;
};

}  // namespace dtplan
