#pragma once

#include <memory>

#include "planner/search/deadline.h"
#include "planner/search/pipeline_recipes.h"
#include "planner/search/step_planner.h"

namespace dtplan {

/// Chooses what PlanOptions::recipes leaves open: the level of activation checkpointing, how many blocks it
/// covers, and the micro-batches of gradient accumulation.
///
/// Planning one recipe takes as long as planning a graph, so this is a best-first search on a closed-form
/// estimate of the step time:
///
///     compute + slowdown * traffic + (1 - slowdown) * max(0, traffic - kHidingShare * compute)
///
/// It passes over recipes that cannot fit, or whose estimate does not beat the best plan by the budget's
/// least gain. The estimate is no bound, so a faster recipe can be missed. On a mesh with a pipeline, it
/// plans what PipelineRecipes proposes.
class RecipeSearch {
 public:
  /// When to stop planning recipes.
  struct Budget {
    double least_gain;  ///< As a share of the step time.
    int max_plans;      ///< Of those that fit.
  };

  /// What the caller sets for one search. With `groups`, it plans on a coarser view of the mesh.
  struct Terms {
    Budget budget;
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
  /// Works further on the best recipe's plan, and on how many of its blocks are recomputed.
  void refine();
  /// See StepPlanner::break_ties().
  void break_ties();
  /// Spends what is left of a time limit on recipes with worse estimates, and then on the best one's problem.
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
  /// A recipe that has been planned.
  struct Trial {
    Recipe recipe;
    bool fits, is_short_of_memory;
    int64_t least_memory;
  };
  /// A recipe that has not, and its estimated step time in nanoseconds.
  struct Estimate {
    int level, microbatches;
    int unrecomputed;  ///< Blocks that keep their activations as the level below does.
    double time;
  };

  bool must_find() const { return terms_.must_find && !has_plan(); }
  solver::SolveOptions solve_options() const;
  bool is_out_of_time() const { return !must_find() && deadline_.is_up(); }
  /// Runs `work` until the deadline cancels it. Returns whether there is time left.
  bool in_time(const std::function<void()>& work);
  void try_recipes(std::optional<Nanoseconds> to_beat);
  void try_pipelines();
  void refine_best();
  bool is_preferred(const StepPlanner& planner) const;
  /// The bytes that the step's tensors may take, over all ranks.
  double all_memory() const;
  std::vector<int> microbatch_counts() const;
  double gather_time(double bytes) const;
  /// A rank's estimated compute, in nanoseconds, at a level of recomputation and in one micro-batch.
  double even_compute(int level) const;
  double launches(int level, int microbatches) const;
  double splitting_cost(int microbatches) const;
  /// The step time of so much compute and background traffic, by the formula above.
  double overlapped(double compute, double traffic) const;
  Estimate estimate(int level, int microbatches) const;
  /// What a rank's peak grows by if one block drops from `level` to the level below.
  double bytes_to_keep_a_block(int level, int microbatches) const;
  /// `recipe`, with its last `blocks` blocks at the level below.
  Recipe recomputing_fewer(Recipe recipe, int blocks) const;
  /// Whether a recipe might fit, and no trial has shown it to be too large or needlessly lean.
  bool is_open(int level, int microbatches) const;
  /// The open recipe with the best estimate, if that is worth planning.
  std::optional<Estimate> next_estimate(std::optional<Nanoseconds> to_beat);
  /// Nothing if a bound shows that no recipe beats `to_beat`.
  std::optional<Trial> attempt(const Recipe& recipe, std::optional<Nanoseconds> to_beat = {},
                               bool refines = false);
  void try_last_resorts();
  /// How many more of the best recipe's blocks could keep their activations in a plan's memory headroom, and
  /// the share of its time that this would save.
  std::pair<int, double> room_beside(const Summary& summary, double per_block) const;
  void recompute_fewer_blocks();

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
  std::optional<PipelineRecipes> pipelines_;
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
