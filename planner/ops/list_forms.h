#pragma once

#include "planner/ops/graph_builder.h"

namespace dtplan {

/// If `spec` is a _foreach_ or fused optimizer op, adds one op for each element of its lists and returns
/// true. Each element can then have a placement of its own.
bool add_list_op(GraphBuilder& builder, const NodeSpec& spec);

}  // namespace dtplan
