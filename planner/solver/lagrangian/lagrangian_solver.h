#pragma once

#include <vector>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// Solves the Lagrangian subproblem: min over x of cost(x) + sum over usages of multiplier * bytes(x).
///
/// ReducedProblem eliminates the nodes with at most two neighbours. A small core is solved exactly by bucket
/// elimination. A larger one is solved by TRW-S, first with like layers folded into one and then whole. Each
/// call starts from the last one's messages and choice, since multipliers change little between calls.
class LagrangianSolver {
 public:
  enum class Depth {
    quick,    ///< Repeated blocks make the same choices, and the bound may be loose.
    thorough  ///< Every block is free, and the bound is worked on.
  };
  struct Answer {
    Choice choice;
    double energy;  ///< The relaxed cost of `choice`.
    double bound;   ///< No choice has a lower relaxed cost.
  };

  /// `problem` must outlive this.
  LagrangianSolver(const Problem& problem, Effort effort) : problem_(problem), effort_(effort) {}

  Answer solve(const std::vector<double>& usage_multipliers, Depth depth);

 private:
  const Problem& problem_;
  Effort effort_;
  Choice last_choice_;
  Cells last_messages_;
};

}  // namespace dtplan::solver
