#pragma once

#include <array>
#include <span>
#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// The quotient of a problem in which the nodes of each class must take one state. It has only the time steps
/// that have been asked for, so a choice's peak is checked in the whole problem.
class TiedProblem {
 public:
  /// `whole` must outlive this. `leaders` has the first node of each node's class. It starts with no costs.
  TiedProblem(const Problem& whole, const std::vector<int>& leaders);

  const Problem& problem() const { return tied_; }
  int node_of(int whole_node) const { return node_of_[whole_node]; }
  /// By its own time step, the whole problem's.
  const std::vector<int>& watched() const { return watched_; }
  Choice expand(const Choice& tied) const;

  void add_costs(std::span<const Term> of_whole);
  /// Adds a time step of the whole problem. Returns false if it was there already.
  bool watch(int time_step);

 private:
  /// Equal terms are added up into one.
  std::vector<Term> merged(std::span<const Term> terms);

  const Problem& whole_;
  std::vector<int> node_of_, watched_;
  HashMap<std::array<int, 3>, int> table_ids_;
  Problem tied_;
};

}  // namespace dtplan::solver
