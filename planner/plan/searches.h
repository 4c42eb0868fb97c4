#pragma once

#include "planner/plan/planner.h"
#include "planner/plan/solving.h"

namespace dtplan {

/// Makes the choice that `options.strategy` asks for. With "auto", the bound holds for every plan.
ShortlistSolution search(const Formulation& formulation, const PlanOptions& options,
                         const solver::SolveOptions& solve_options);

}  // namespace dtplan
