#pragma once

#include "planner/cost/cost_model.h"

namespace dtplan {

/// A collective's work: one tensor, or several that are sent as one.
struct Bucket {
  Move move;
  int64_t bytes_before = 0, bytes_after = 0;

  Nanoseconds time(const CostModel& costs) const { return costs.move_time(move, bytes_before, bytes_after); }
  Bucket with(const Bucket& other) const {
    return {move, checked_add(bytes_before, other.bytes_before), checked_add(bytes_after, other.bytes_after)};
  }
  /// See ShardedStep::bucket_latencies. A larger bucket shares its latency more widely, and makes its first
  /// member wait longer.
  bool is_small(const CostModel& costs, int latencies) const {
    return time(costs) < latencies * costs.move_time(move, 1, 1);
  }
  /// Whether `other` should join: always if this is small, and otherwise if `other` is small and hardly
  /// delays it.
  bool takes(const Bucket& other, const CostModel& costs, int latencies) const {
    // A delay of at most 1/50 of the bucket's time.
    constexpr int kShare = 50;
    return is_small(costs, latencies) || (other.is_small(costs, latencies) &&
                                          with(other).time(costs) - time(costs) <= time(costs) / kShare);
  }
};

}  // namespace dtplan
