#pragma once

#include "planner/solver/core/solution.h"

namespace dtplan::solver {

/// The quick search: Lagrangian relaxation of the memory limit, for problems made of like layers.
/// CuttingPlanes proposes multipliers, LagrangianSolver finds the cheapest choice and a bound at each, and
/// LocalSearch recombines the choices on either side of the limit. If nothing fits, the choice is the one
/// that needs the least memory.
Solution search_layers(const Problem& problem, const SolveOptions& options);

}  // namespace dtplan::solver
