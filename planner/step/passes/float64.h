#pragma once

#include "planner/ir/graph.h"
#include "planner/ops/registry/registry.h"

namespace dtplan {

/// The same graph with every floating-point tensor in float64.
Graph in_float64(const Graph& graph, const std::shared_ptr<const Registry>& registry);

}  // namespace dtplan
