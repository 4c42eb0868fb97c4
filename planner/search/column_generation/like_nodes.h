#pragma once

#include <vector>

#include "planner/search/column_generation/priced_graph.h"

namespace dtplan::lazy {

/// A node with this many is taken to serve every layer.
constexpr int kLinksOfAHub = 32;

/// For each node, the first node of its class. A class is the nodes that stand at one place in a repeated
/// block: they have equal costs, and links of equal kinds in the same order. A node within `margin` links
/// of an irregularity, such as the end of a stack of layers, is alone.
std::vector<int> like_nodes(const PricedGraph& graph, int margin);

}  // namespace dtplan::lazy
