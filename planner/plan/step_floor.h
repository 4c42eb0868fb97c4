#pragma once

#include "planner/plan/plan.h"

namespace dtplan {

/// No plan of the user's graph, with this optimizer and precision on this mesh, has a shorter step, however
/// it is sharded, recomputed, fused, or cut into micro-batches and stages. It is a roofline bound. Each
/// contraction runs at least once, and at best splits evenly over all GPUs. Between them, a perfect compiler
/// would still read what one makes and write what the next takes. The optimizer reads and writes its state.
/// Communication is free.
Nanoseconds step_floor(const ShardedStep& sharded);

}  // namespace dtplan
