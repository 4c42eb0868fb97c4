#pragma once

#include "planner/problem/formulation.h"
#include "planner/search/planner.h"

namespace dtplan {

/// For each node, the states with the placements that its partner had in `old`. Failing that, those that
/// split the same dims; failing that, as for a new op, all.
Shortlists old_choices(const Formulation& formulation, const PlannedProgram& old);

}  // namespace dtplan
