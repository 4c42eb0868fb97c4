#pragma once

#include "planner/solver/core/multipliers.h"

namespace dtplan::lazy {

solver::Multipliers scaled(solver::Multipliers multipliers, double factor);

/// The same total on at most `max_time_steps` time steps, none of which has a negligible share.
solver::Multipliers merged(solver::Multipliers multipliers, int max_time_steps);

}  // namespace dtplan::lazy
