#pragma once

#include "planner/problem/formulation.h"
#include "planner/search/planner.h"

namespace dtplan {

/// For each node, the states that do what `old` did. Failing that it is those that do the like, and failing
/// that all, as for an op that is new.
Shortlists old_choices(const Formulation& formulation, const PlannedProgram& old);

}  // namespace dtplan
