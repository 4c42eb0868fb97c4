#pragma once

#include "planner/ir/graph.h"
#include "planner/ops/registry/registry.h"

namespace dtplan {

/// A graph of one small float64 call of `definition`: on its example shapes, or else on the first plain guess
/// that it accepts. Nothing if it accepts none.
std::optional<Graph> example_call(const std::shared_ptr<const Registry>& registry,
                                  const Definition& definition);

/// A graph of just this node, whose operands are all inputs.
Graph isolated(const Graph& graph, const Node& node, const std::shared_ptr<const Registry>& registry);

}  // namespace dtplan
