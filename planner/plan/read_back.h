#pragma once

#include "planner/plan/formulation.h"
#include "planner/plan/plan.h"

namespace dtplan {

/// Fills in the plan's placements and instructions with the very moves that `choice` was charged for.
void read_back(const Formulation& formulation, const solver::Choice& choice, Plan& plan);

}  // namespace dtplan
