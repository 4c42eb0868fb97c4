#pragma once

#include "planner/sharding/move.h"
#include "runtime/gpu/record/recorder.h"

namespace dtplan::runtime::gpu {

/// Slices, and along each axis that turns partial leaves the value on the first rank alone.
Lazy move_locally(Recorder& recorder, const Lazy& shard, AxisSet axes, const Region& from, const Region& to);

/// Records a collective, with whatever packing its dims need. `shard` is stored, or null on a rank that a
/// broadcast is yet to reach. The result is stored.
Lazy move_across(Recorder& recorder, const Lazy& shard, DType dtype, const Move& move, const Region& from,
                 const Region& to);

}  // namespace dtplan::runtime::gpu
