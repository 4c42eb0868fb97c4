#pragma once

#include "planner/solver/core/solution.h"

namespace dtplan::solver {

Solution solve(const Problem& problem, const SolveOptions& options);

}  // namespace dtplan::solver
