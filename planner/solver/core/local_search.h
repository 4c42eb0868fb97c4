#pragma once

#include <vector>

#include "planner/solver/core/incidence.h"

namespace dtplan::solver {

/// Primal heuristics under the true memory limit: a greedy knapsack over the parts in which two choices
/// differ, and iterated conditional modes (ICM). Multipliers alone find choices on either side of the limit;
/// these find the ones in between.
class LocalSearch {
 public:
  /// `problem` must outlive this.
  LocalSearch(const Problem& problem, double limit) : problem_(problem), limit_(limit), incidence_(problem) {}

  /// Starts from `base`, which fits, and takes over the independent parts of `donor` that save the most cost
  /// a byte, while they fit.
  Choice recombine(const Choice& base, const Choice& donor) const;

  /// Changes one node at a time while that saves cost and still fits.
  Choice polish(Choice choice) const;

 private:
  class Walk;
  /// Groups of nodes on which the two differ, such that no term spans two groups.
  std::vector<std::vector<int>> differences(const Choice& a, const Choice& b) const;

  /// Takes as much of a group from one of its ends as saves the most and fits.
  static void take_best_end(Walk& walk, std::vector<int> group, const Choice& donor);

  const Problem& problem_;
  double limit_;
  Incidence incidence_;
};

}  // namespace dtplan::solver
