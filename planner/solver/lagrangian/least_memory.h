#pragma once

#include "planner/solver/core/effort.h"
#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// The choice with the lowest peak that the search can find. It does not depend on any limit, so a limit of
/// that peak is sure to be met.
Choice least_memory_choice(const Problem& problem, const Effort& effort);

}  // namespace dtplan::solver
