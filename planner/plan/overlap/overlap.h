#pragma once

#include "planner/cost/cost_model.h"
#include "planner/plan/program.h"

namespace dtplan {

/// Reorders a program so that communication runs behind compute: weights are gathered ahead of
/// their use, the wait for a gradient's reduction is put off, and small collectives come together as buckets.
/// It uses only the memory that the limit leaves, and changes nothing unless the step gets faster.
Program overlap_communication(Program program, const CostModel& costs, std::optional<int64_t> memory_limit);

}  // namespace dtplan
