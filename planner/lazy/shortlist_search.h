#pragma once

#include "planner/plan/formulation.h"
#include "planner/solver/solve.h"

namespace dtplan::lazy {

struct ShortlistSolution {
  /// Its choice is among all of each node's states, and its bound holds for all of them.
  solver::Solution solution;
  Shortlists shortlists;  ///< Those within which it was found.
};

/// Column generation. Messages over all states, at some memory prices, give a bound and each node's promising
/// states. The dense problem over those gives a plan, and better prices.
ShortlistSolution search_by_shortlists(const Formulation& formulation, const solver::SolveOptions& options);

}  // namespace dtplan::lazy
