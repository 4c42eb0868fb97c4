#pragma once

#include "planner/ops/graph_builder.h"

/// Dead-code elimination drops the ops that no output depends on. These functions keep it from dropping a
/// write.
namespace dtplan {

/// Returns the last values of each input that an op wrote to, as "NAME.updated", unless an output holds them.
void return_written_inputs(GraphBuilder& builder);

/// Throws if no output depends on an unknown op whose result is written to, since that may be a view.
void check_unknown_views(const GraphBuilder& builder);

/// Throws if no output depends on an op from outside PyTorch. An export does not say whether such an op
/// writes to its arguments, and a model has no other reason to call it.
void check_unused_custom_ops(const Graph& graph);

}  // namespace dtplan
