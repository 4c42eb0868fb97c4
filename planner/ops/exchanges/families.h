#pragma once

#include "planner/ops/registry/registry.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"

/// dtplan's own operators, which exist to move data between ranks. See docs/experts.md and
/// docs/symmetric-memory.md.
namespace dtplan {

void define_exchanges(Registry& registry);

void define_experts(Registry& registry);
void define_symmetric(Registry& registry);
void define_variable_exchanges(Registry& registry);

/// The size of dim 0, along which a `symmetric` operator's tensors have one entry for each member of the
/// team.
int64_t team_size(Value x);
/// The same values; if any index is not below `size`, running it is an error.
Value checked_below(Value index, int64_t size);

}  // namespace dtplan
