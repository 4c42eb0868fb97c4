#pragma once

#include "planner/ops/graph_builder.h"

namespace dtplan {

/// The body of `as_strided` takes a contiguous input that starts its storage. This changes a call's arguments
/// so that it gets one: the input if that holds all that is read, or else the tensor that owns the storage,
/// with its dims permuted into the order in which they lie.
void point_at_storage(GraphBuilder& builder, const Signature& signature, NodeSpec& spec);

}  // namespace dtplan
