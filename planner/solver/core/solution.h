#pragma once

#include <functional>
#include <limits>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/multipliers.h"
#include "planner/solver/core/problem.h"

namespace dtplan::solver {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

struct Solution {
  Choice choice;
  double cost = kUnlimited;
  double peak = kUnlimited;
  double lower_bound = 0;  ///< No choice within the limit costs less.
  /// If false, nothing was found within the limit, and `choice` is the one that needs the least memory.
  bool fits = false;
  Multipliers multipliers{};  ///< The memory multipliers that gave the best bound.

  /// A Lagrangian bound holds for every limit: no choice costs less than `relaxed - multiplier * limit`.
  struct BoundLine {
    double relaxed, multiplier;
  };
  std::vector<BoundLine> bound_lines{};

  /// The bound for another limit than `searched`, within which it was found.
  double bound_within(double limit, double searched) const {
    double bound = limit <= searched ? lower_bound : 0;
    for (const auto& [relaxed, multiplier] : bound_lines)
      bound = std::max(bound, multiplier == 0 ? relaxed : relaxed - multiplier * limit);
    return bound;
  }
};

struct SolveOptions {
  double memory_limit = kUnlimited;
  Effort effort{};
  /// The search gives up, perhaps with no choice at all, once it proves that nothing costs less than this.
  double cutoff = kUnlimited;
  /// Called between rounds with the best so far, whose choice is not to be relied on.
  std::function<void(const Solution&)> on_progress{};
  /// When the deep search stops: at a gap of half a percent, where plans tie, or after about a tenth of a
  /// second's work. A small problem is worked on until there is no gap at all.
  Goal goal{0.005, 1e8};
};

}  // namespace dtplan::solver
