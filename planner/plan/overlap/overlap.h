#pragma once

#include "planner/cost/cost_model.h"
#include "planner/plan/program.h"

namespace dtplan {

struct OverlapStyle {
  int bucket_latencies = kUsualBucketLatencies;  ///< See ShardedStep.
  /// How many of the largest transfer may be in flight each way. Two mostly keep a lane busy.
  int in_flight = 2;
};

/// Reorders a program so that communication runs behind compute, by greedy list scheduling on an estimated
/// clock. Small like collectives are grouped into buckets. Going backwards, each gather of weights is
/// prefetched as late as still arrives in time:
///
///     start = min(when it is needed, the next gather's start) - duration
///
/// Going forwards, the wait for each gradient's reduction is put off until it should be done. Both use only
/// the memory headroom under the limit. Then form_rings() hides what it can of the activations' collectives.
/// Last, it tries the overlaps of microbatches.h. Returns nothing unless the simulated step gets faster.
std::optional<Program> overlap_communication(const Program& program, const CostModel& costs,
                                             std::optional<int64_t> memory_limit, OverlapStyle style = {});

}  // namespace dtplan
