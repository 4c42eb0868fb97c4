#pragma once

#include <memory>

#include "planner/search/deadline.h"
#include "planner/search/step_catalog.h"
#include "planner/search/step_planner.h"

namespace dtplan {

/// Chooses what PlanOptions::recipes leaves open. Planning one recipe takes as long as planning a graph, so
/// it takes them in the order of a rough estimate, and passes over those that cannot fit or hardly could win.
class RecipeSearch {
 public:
  struct Patience {
    double least_gain;  ///< As a share of the step time.
    int max_plans;      ///< Of those that fit.
  };

  struct Terms {
    Patience patience;
    /// No other search has a plan in hand, so screen() goes on past the time limit until this one has.
    bool must_find = false;
    AxisGroups groups{};
  };

  /// The arguments must outlive this.
  RecipeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options, const Deadline& deadline,
               Terms terms);

  /// Once one fits, no recipe is tried that is not likely to be faster than `to_beat`. None is at all if
  /// least_compute() is no less than that.
  void screen(std::optional<Nanoseconds> to_beat = {});
  bool is_pruned() const { return !best_ && !is_cut_short_; }
  /// A bound on the step time under any of the recipes.
  Nanoseconds least_compute() const;
  /// Takes trouble over the best recipe, and over how many of its blocks are recomputed.
  void refine();
  /// See StepPlanner::break_ties().
  void break_ties();
  /// Spends what is left of a time limit on unlikelier recipes, and then on the best one's problem.
  void persist();

  bool has_plan() const { return best_ && best_->fits(); }
  /// Whether the deadline ended screen(), refine() or break_ties(). Having no plan then proves nothing.
  bool is_cut_short() const { return is_cut_short_; }
  /// The preferred one that fits; if none does, the one that needs the least memory. A search that was cut
  /// short or pruned may have none.
  const StepPlanner& best() const { return *best_; }
  PlannedProgram finish();
  /// For a search on a coarser view of the mesh, whose own bound says nothing of the `full` search's plans.
  PlannedProgram finish_as_draft(const RecipeSearch& full);

 private:
  struct Trial {
    Recipe recipe;
    bool fits, is_short_of_memory;
    int64_t least_memory;
  };
  struct Estimate {
    int level, microbatches;
    int spared;  ///< Blocks that are at the level below.
    double time;
  };

  bool must_find() const { return terms_.must_find && !has_plan(); }
  solver::SolveOptions solve_options() const;
  bool is_out_of_time() const { return !must_find() && deadline_.is_up(); }
  /// Runs `work` until the deadline cancels it. Returns whether there is time left.
  bool in_time(const std::function<void()>& work);
  void try_recipes(std::optional<Nanoseconds> to_beat);
  void refine_best();
  bool is_preferred(const StepPlanner& planner) const;
  /// For tensors in the step, over all ranks.
  double all_memory() const;
  std::vector<int> microbatch_counts() const;
  double passing(double bytes) const;
  double even_compute(int level) const;
  double launches(int level, int microbatches) const;
  double splitting_cost(int microbatches) const;
  double overlapped(double compute, double traffic) const;
  Estimate estimate(int level, int microbatches) const;
  double bytes_to_spare_a_block(int level, int microbatches) const;
  Recipe sparing(Recipe recipe, int blocks) const;
  bool is_open(int level, int microbatches) const;
  std::optional<Estimate> next_estimate(std::optional<Nanoseconds> to_beat);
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
  const Deadline& deadline_;
  Terms terms_;
  CostModel costs_;
  std::vector<int> counts_;
  std::optional<int64_t> limit_;
  /// The bytes of the optimizer's state outside the step, and of that part of it that whole weights
  /// replicate.
  double state_ = 0, state_like_weights_ = 0;
  std::unique_ptr<StepPlanner> best_;
  Nanoseconds fastest_ = INT64_MAX;  ///< Under any recipe.
  bool is_cut_short_ = false, is_persisting_ = false;
  std::vector<Trial> trials_;
  int levels_seen_ = 1;
  /// The least that a rank's compute has been, as a share of the whole step's on one GPU.
  std::optional<double> compute_share_;
  /// How much more than an even share the activations took, when they did not fit.
  double waste_ = 1;
};

}  // namespace dtplan
