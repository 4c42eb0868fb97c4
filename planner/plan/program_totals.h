#pragma once

#include "planner/cost/cost_model.h"
#include "planner/plan/program.h"

namespace dtplan {

/// Works out all that depends on the order of the commands: what is repeated, when values are freed, the
/// buckets, and the summary but for its count of fallback ops. It may be called again after a reordering.
void add_up(const CostModel& costs, Program& program);

}  // namespace dtplan
