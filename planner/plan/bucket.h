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
  /// Whether latency is a large part of its time.
  bool is_small(const CostModel& costs) const {
    // Below this, latency is over a fifth of the time, and is worth sharing. A larger bucket saves little
    // more, and makes its first member wait longer.
    constexpr int kLatencies = 5;
    return time(costs) < kLatencies * costs.move_time(move, 1, 1);
  }
  /// Whether `other` should join: always if this is small, and otherwise if `other` is small and hardly
  /// delays it.
  bool takes(const Bucket& other, const CostModel& costs) const {
    // A delay of at most 1/50 of the bucket's time.
    constexpr int kShare = 50;
    return is_small(costs) ||
           (other.is_small(costs) && with(other).time(costs) - time(costs) <= time(costs) / kShare);
  }
};

}  // namespace dtplan
