#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// Sets Command::hidden from the cluster's Framework. Its overlaps run a collective in pieces beside compute
/// that the plan's order puts before or after it, so each is priced as
///
///     hidden = hidden_share * min(the collective's time, that compute)
///
/// and no compute hides two collectives. A matmul in n pieces leaves one piece's transfer exposed.
void apply_framework(const CostModel& costs, Program& program);

}  // namespace dtplan
