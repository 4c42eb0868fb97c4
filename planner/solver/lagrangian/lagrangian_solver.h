#pragma once

#include <vector>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// Minimises a problem's costs plus a price on each usage, with no limit.
/// Each call starts from the last one's messages and choice, since multipliers change little between calls.
class LagrangianSolver {
 public:
  enum class Depth {
    quick,    ///< Repeated blocks make the same choices, and the bound may be loose.
    thorough  ///< Every block is free, and the bound is worked on.
  };
  struct Answer {
    Choice choice;
    double energy;  ///< The priced cost of `choice`.
    double bound;   ///< No choice has a lower priced cost.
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
