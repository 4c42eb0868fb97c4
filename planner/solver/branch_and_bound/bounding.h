#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/multipliers.h"

namespace dtplan::solver {

/// The choices that use only some of each node's states.
struct Branch {
  std::vector<bool> is_allowed;  ///< By node, then state.
  Multipliers multipliers;       ///< Where to start, by original time steps.
  double bound;                  ///< A whole number. No choice here that fits costs less.
};

/// What bound_branch() found.
struct Bounded {
  std::optional<Choice> best;  ///< It fits.
  double best_cost;            ///< With no choice, the cutoff.
  /// They hold a best choice of the branch, if that costs less than `best_cost`. The more promising comes
  /// first.
  std::vector<Branch> children{};
  std::vector<Choice> near_misses{};  ///< Cheapest at multipliers near the best, whether they fit or not.
  double work = 0;
};

struct BoundingOptions {
  double limit;
  double cutoff;  ///< Only choices that cost less are of interest. It is finite.
  uint64_t seed;
  Effort effort;
  double max_work = std::numeric_limits<double>::infinity();  ///< For the multipliers of one branch.
  /// Told the result so far and the branch's bound.
  std::function<void(const Bounded&, double)> on_progress{};
};

/// Processes one node of the branch-and-bound tree: presolves the branch, maximises its Lagrangian dual,
/// drops each state whose own bound reaches the best cost (reduced-cost fixing), and splits what is left in
/// two.
Bounded bound_branch(const Problem& problem, const Branch& branch, const BoundingOptions& options);

}  // namespace dtplan::solver
