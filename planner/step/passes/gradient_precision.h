#pragma once

#include <vector>

#include "planner/ir/graph.h"

namespace dtplan {

/// Has the op that makes each 16-bit gradient give it in float32, so that no rank can reduce it in less.
/// `outputs` are the gradients, as indices into the graph's outputs.
void widen_gradients(Graph& graph, const std::vector<int>& outputs);

}  // namespace dtplan
