#pragma once

#include "planner/search/step_catalog.h"
#include "planner/search/step_planner.h"

namespace dtplan {

/// Proposes recipes for a mesh with no pipeline, by branch and bound over the micro-batches and the number of
/// blocks at each level of recomputation.
///
/// A recipe's floor starts as its compute, split evenly. Each recipe R that is planned then gives a cut for
/// every other, from the Lagrangian bound that its solver proved for all memory limits:
///
///     floor = compute + (R's bound in the limit plus the activations saved against R - R's compute)
///
/// Less recomputation can save at most a third of that overhead, as it drops one pass of three, and fewer
/// micro-batches at most their share of it. A recipe that does not fit gives a like cut on memory. A recipe
/// is proposed only while its floor is under the time to beat.
class RecipeFloors {
 public:
  /// The arguments must outlive this.
  RecipeFloors(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options);

  std::optional<Recipe> next(double to_beat);
  /// After the planner's search.
  void learn(const StepPlanner& planner);
  /// Those that may need the least memory, whatever the limit.
  std::vector<Recipe> leanest();

 private:
  struct Point {
    int level, microbatches;
    int kept = 0;  ///< The last blocks, which are at the level below.

    bool operator==(const Point&) const = default;
  };
  struct Trial {
    Point point;
    solver::Solution proof;  ///< Its bounds only.
    double searched_limit, least_compute;
    double activations;  ///< A rank's bytes of them, as its plan shards them.
    /// Over the bound: the step of the solver's own plan, and that of the fastest that fits.
    double first_ratio = 1, final_ratio = 1;
    bool is_ample = false;
    std::optional<double> least_memory{};  ///< If it does not fit.
  };

  std::vector<int> microbatch_counts() const;
  /// A figure of StepSize, between two levels.
  double size_at(const Point& point, double StepSize::*figure) const;
  double compute(const Point& point) const;
  /// A rank's bytes, split evenly.
  double activations(const Point& point) const;
  double lasting(const Point& point) const;
  /// Infinite if it cannot fit. `own` is what its activations take.
  double floor(const Point& point, double own) const;
  double floor(const Point& point) const { return floor(point, activations(point)); }
  /// The point to plan next at this level and count, and the least floor there.
  std::optional<std::pair<Point, double>> best_of(int level, int microbatches, double to_beat) const;
  double handicap(const Point& point) const;
  Recipe recipe_at(const Point& point) const;

  StepCatalog& steps_;
  const Mesh& mesh_;
  const PlanOptions& options_;
  CostModel costs_;
  std::vector<int> counts_;
  double limit_, most_room_;
  double outside_state_ = 0;  ///< Its bytes, over all ranks.
  std::vector<Trial> trials_;
};

}  // namespace dtplan
