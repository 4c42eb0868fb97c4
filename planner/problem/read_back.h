#pragma once

#include "planner/plan/plan.h"
#include "planner/problem/formulation.h"

namespace dtplan {

/// Fills in the plan's placements and instructions with the very moves that `choice` was charged for.
void read_back(const Formulation& formulation, const solver::Choice& choice, Plan& plan);

}  // namespace dtplan
