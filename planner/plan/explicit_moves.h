#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// Throws a Rejection that names the first op which needs a collective that the graph did not ask for.
void check_only_explicit_moves(const Program& program);

}  // namespace dtplan
