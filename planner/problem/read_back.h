#pragma once

#include "planner/plan/plan.h"
#include "planner/problem/formulation.h"

namespace dtplan {

/// The plan of `setting` that makes the very moves that `choice` was charged for. It has no prices yet.
Plan read_back(const Formulation& formulation, const solver::Choice& choice, const ShardedStep& setting);

}  // namespace dtplan
