#pragma once

#include <vector>

#include "planner/solver/core/problem.h"
#include "planner/solver/lagrangian/table_algebra.h"

namespace dtplan::solver {

/// Series-parallel reduction of a Lagrangian subproblem. Usages times their multipliers become costs, and
/// every node with one state or at most two neighbours is eliminated exactly, by a min-plus product
/// (TableAlgebra::folded and bridged). What is left is the core.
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
