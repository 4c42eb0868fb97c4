#pragma once

#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// Bucket elimination (Dechter): minimises a model exactly over a shortlist of states for each node. Each
/// node v in turn, the one with the smallest table first, is replaced by a factor over its neighbours:
///
///     f(neighbours) = min over v's states of the sum of the factors that involve v
///
/// Where that table would be too large, a neighbour is held at the first state on its list.
class BucketElimination {
 public:
  /// `model` must outlive this. `table_limit` bounds the combinations that one node's elimination may visit.
  BucketElimination(const PairwiseModel& model, std::vector<std::vector<int>> shortlists, double table_limit);

  /// Whether no node had to be held, so that solve() covers every combination of the shortlists.
  bool is_complete() const { return is_complete_; }
  /// The combinations that solve() will visit.
  double work() const { return work_; }

  Choice solve() const;

 private:
  struct Factor;
  int options(int node) const { return count(shortlists_[node]); }
  void choose_order(double table_limit);
  Factor eliminate(int node, const std::vector<Factor>& bucket, std::vector<int>& best_options) const;

  const PairwiseModel& model_;
  std::vector<std::vector<int>> shortlists_;
  std::vector<int> order_;
  bool is_complete_ = true;
  double work_ = 0;
};

}  // namespace dtplan::solver
