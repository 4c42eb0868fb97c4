#pragma once

#include "planner/cost/cost_model.h"
#include "planner/plan/program.h"

namespace dtplan {

/// Reorders a program so that communication runs behind compute, by greedy list scheduling on an estimated
/// clock. Small like collectives are grouped into buckets. Going backwards, each gather of weights is
/// prefetched as late as still arrives in time:
///
///     start = min(when it is needed, the next gather's start) - duration
///
/// Going forwards, the wait for each gradient's reduction is put off until it should be done. Both use only
/// the memory headroom under the limit. The program comes back unchanged unless the simulated step gets
/// faster.
Program overlap_communication(Program program, const CostModel& costs, std::optional<int64_t> memory_limit);

}  // namespace dtplan
