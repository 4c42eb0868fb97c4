#pragma once

#include "planner/solver/core/solution.h"

namespace dtplan::solver {

/// The quick search, for problems made of like layers: looks for the multipliers at which the cheapest choice
/// just fits, solving each repeated block once, and mixes the choices on either side of the limit. If nothing
/// fits, the choice is the one that needs the least memory.
Solution search_layers(const Problem& problem, const SolveOptions& options);

}  // namespace dtplan::solver
