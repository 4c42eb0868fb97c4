#pragma once

#include "planner/solver/core/solution.h"

namespace dtplan::solver {

/// Minimises the problem's cost within the memory limit, and bounds the optimum from below. The quick search
/// (lagrangian/) runs first. The deep search (branch_and_bound/) follows if the gap is over `options.goal`
/// and the goal has work enough. A problem with prohibited pairs goes straight to the deep search.
Solution solve(const Problem& problem, const SolveOptions& options);

}  // namespace dtplan::solver
