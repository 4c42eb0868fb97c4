#pragma once

#include <memory>

#include "planner/search/deadline.h"
#include "planner/search/pipeline_recipes.h"
#include "planner/search/recipe_floors.h"

namespace dtplan {

/// Chooses what PlanOptions::recipes leaves open. It plans and simulates what RecipeFloors proposes, or on a
/// mesh with a pipeline PipelineRecipes, until no recipe is left that could gain enough, or its work is
/// spent.
class RecipeSearch {
 public:
  /// When to stop planning recipes.
  struct Budget {
    double least_gain;  ///< As a share of the step time.
    int64_t work;       ///< See StepPlanner::work(). It is passed only to find a first plan.
  };

  /// A recipe is planned if it could gain 1%, for up to about five seconds in all.
  static constexpr Budget kUsual{0.01, 1'500'000};

  /// What the caller sets for one search. With `groups`, it plans on a coarser view of the mesh.
  struct Terms {
    Budget budget;
    /// No other search has a plan in hand, so screen() goes on past the time limit until this one has.
    bool must_find = false;
    AxisGroups groups{};
    /// Where few plans can be afforded, the first is of the recipe that PipelineRecipes estimates to be
    /// fastest.
    bool starts_from_estimate = false;
  };

  /// The arguments must outlive this.
  RecipeSearch(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options, const Deadline& deadline,
               Terms terms);

  /// Once one recipe has been planned, no other is that cannot beat `to_beat`.
  void screen(std::optional<Nanoseconds> to_beat = {});
  /// Goes on with more work to spend; on a pipeline, enough for one plan that mends the estimates.
  void screen_further(int64_t work);
  /// Whether it has no plan only because none could beat that.
  bool is_pruned() const { return !has_plan() && is_beaten_; }
  int64_t work() const { return work_; }
  /// Works further on the plans that may still turn out fastest.
  void refine();
  /// See StepPlanner::break_ties().
  void break_ties();
  /// Spends what is left of a time limit on less likely recipes, and then on the best one's problem.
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
  /// What came of planning a recipe.
  struct Trial {
    bool fits, is_short_of_memory;
    int64_t least_memory;
    std::optional<Nanoseconds> step;
  };

  bool must_find() const { return terms_.must_find && !has_plan(); }
  solver::SolveOptions solve_options() const;
  bool is_out_of_time() const { return !must_find() && deadline_.is_up(); }
  /// Runs `work` until the deadline cancels it. Returns whether there is time left.
  bool in_time(const std::function<void()>& work);
  bool may_go_on() const;
  void try_recipes();
  void try_pipelines();
  void try_leanest(const std::vector<Recipe>& recipes);
  Trial attempt(const Recipe& recipe);
  void enter(std::unique_ptr<StepPlanner> planner);
  bool is_preferred(const StepPlanner& planner) const;
  bool has_hope(const StepPlanner& planner) const;
  int useful_key_head_copies() const;
  void try_variant(int loss_chunks, int key_head_copies);
  void try_variants();
  void refine_all();

  StepCatalog* steps_;
  const Mesh& mesh_;
  const PlanOptions& options_;
  const Deadline& deadline_;
  Terms terms_;
  std::optional<RecipeFloors> floors_;
  std::optional<PipelineRecipes> pipelines_;
  std::vector<double> ratios_;  ///< Of the pipelines' simulated to their estimated times.
  std::unique_ptr<StepPlanner> best_;
  std::vector<std::unique_ptr<StepPlanner>> runners_up_;
  Nanoseconds fastest_ = INT64_MAX;  ///< Under any recipe.
  Nanoseconds to_beat_ = INT64_MAX;
  int64_t work_ = 0, last_work_ = 0;
  bool is_cut_short_ = false, is_persisting_ = false, is_beaten_ = false;
};

}  // namespace dtplan
