#pragma once

#include <vector>

#include "planner/solver/core/problem.h"
#include "planner/solver/lagrangian/table_algebra.h"

namespace dtplan::solver {

/// A problem with its usages turned into costs, and with every node that has one state or at most two
/// neighbours eliminated exactly. What is left is its core.
class ReducedProblem {
 public:
  /// `usage_multipliers` has the cost of a byte for each of the problem's usages.
  ReducedProblem(const Problem& problem, const std::vector<double>& usage_multipliers, int threads);

  const PairwiseModel& core() const { return core_; }
  Choice project(const Choice& choice) const;
  /// The best choice for the whole problem that agrees with `core_choice`.
  Choice expand(const Choice& core_choice) const;

 private:
  class Eliminator;
  /// A neighbour, and the table whose rows are the eliminated node's states.
  struct Link {
    int neighbour, table;
  };
  struct Eliminated {
    int node, unary;
    std::vector<Link> links;
  };

  int node_count_;
  TableAlgebra algebra_;
  std::vector<Eliminated> eliminated_;
  std::vector<int> core_nodes_;
  PairwiseModel core_;
};

}  // namespace dtplan::solver
