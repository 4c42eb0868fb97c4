#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// Sets Command::hidden and Program::clipping from the cluster's Framework. A trainer overlaps updates and
/// experts in an order of its own, so each is priced as
///
///     hidden = hidden_share * min(the collective's time, the compute beside it)
///
/// and no compute hides two collectives.
void apply_framework(const CostModel& costs, Program& program);

}  // namespace dtplan
