#pragma once

#include "planner/problem/solving.h"

namespace dtplan::lazy {

/// Column generation. Messages over all states, at some memory prices, give a bound and each node's promising
/// states. The dense problem over those gives a plan, and better prices. The bound holds for all states.
ShortlistSolution search_by_shortlists(const Formulation& formulation, const solver::SolveOptions& options);

}  // namespace dtplan::lazy
