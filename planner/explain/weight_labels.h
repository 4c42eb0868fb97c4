#pragma once

#include <string>
#include <vector>

#include "planner/ir/graph.h"

namespace dtplan {

/// A few words for some of a graph's weights: "q/k/v", or "gate/up (20 of 32 layers)".
/// Both lists hold indices into the graph's inputs, and `some` are among `all`.
std::string weights_label(const Graph& graph, const std::vector<int>& some, const std::vector<int>& all);

}  // namespace dtplan
