#pragma once

#include "planner/plan/plan.h"
#include "planner/problem/formulation.h"
#include "planner/solver/solve.h"

namespace dtplan {

struct ShortlistSolution {
  solver::Solution solution;  ///< Its choice is numbered among all of each node's states.
  Shortlists shortlists;      ///< Those within which it was found.
  /// Bounds that hold only for choices that keep to LayerRuns.
  std::vector<solver::Solution::BoundLine> lines_of_runs{};
};

/// Solves the dense problem over `shortlists`. The choice is numbered among all of each node's states, but
/// the bound holds only for those listed.
solver::Solution solve_within(const Formulation& formulation, const Shortlists& shortlists,
                              const solver::SolveOptions& options);
/// From places in the shortlists to states.
void renumber(const Shortlists& shortlists, solver::Choice& choice);

/// No limit becomes solver::kUnlimited.
inline double as_limit(std::optional<int64_t> bytes) {
  return bytes ? static_cast<double>(*bytes) : solver::kUnlimited;
}

/// A choice's objective, in nanoseconds, and its peak memory, in bytes.
struct Appraisal {
  double cost, peak;
  int peak_time_step;
};
Appraisal appraise(const Formulation& formulation, const solver::Choice& choice, int threads);

/// The shortlists that leave only `choice`.
Shortlists only(const solver::Choice& choice);

/// One that fits beats one that does not. Of two that fit the cheaper wins, and of two that don't the
/// smaller.
bool is_better(const solver::Solution& a, const solver::Solution& b);

/// The plan of `setting` that makes the very moves that `choice` was charged for. It has no prices yet.
Plan read_back(const Formulation& formulation, const solver::Choice& choice, const ShardedStep& setting);

}  // namespace dtplan
