#pragma once

#include "planner/ops/tracing/value.h"

namespace dtplan {

/// Where each of some rows goes. See prim::Route for the shapes.
class Routing {
 public:
  /// `bin_of_row` is [group, block, row], and the blocks share the `bins` out evenly. A row is dropped if its
  /// bin is negative, or has been filled by `capacity` earlier rows.
  Routing(Value bin_of_row, int64_t bins, int64_t capacity);

  Value dispatch(Value rows) const;
  Value combine(Value bins) const;
  /// [group, bin]: the rows that each bin was asked to take.
  Value demand() const;

 private:
  int64_t bins_, capacity_;
  Value own_counts_, all_counts_, slots_, kept_counts_;
};

/// Exclusive prefix sums along the last dim.
Value starts_of(Value sizes);
/// As from_all_shards(), for counts. The exchange happens here, once: later equations cannot put it off,
/// which would make each of them repeat it.
Value counts_from_all_shards(Value counts, int64_t dim);

}  // namespace dtplan
