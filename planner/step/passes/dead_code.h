#pragma once

#include <vector>

#include "planner/ir/graph.h"

namespace dtplan {

/// By node: whether some output of the graph depends on its values. Plans leave the others out.
std::vector<bool> live_nodes(const Graph& graph);

/// By tensor: whether a live node reads it, or the graph returns it.
std::vector<bool> needed_tensors(const Graph& graph);

}  // namespace dtplan
