#pragma once

#include <vector>

#include "planner/search/column_generation/relaxed_graph.h"

namespace dtplan::column_generation {

/// A relaxed graph with one node for each class of like nodes, in the order of the flow of data.
///
/// Every end of a link holds a message, and like nodes share theirs: a port is one such shared message. The
/// counts are those of the whole graph, so whatever the messages are, they bound all plans, and not only
/// those that treat like nodes alike.
struct FoldedGraph {
  struct Node {
    int example;  ///< In the relaxed graph.
    int copies = 0;
    std::vector<int> ports{};
  };
  struct Port {
    int node;
    int repeats = 1;  ///< At one copy of the node.
    /// The commonest edge at this port. It alone sets the message; any other must take it as it is.
    int edge = kNone;
    int side = 0;
  };
  struct Edge {
    int kind;
    std::array<int, 2> ports;
    int copies = 0;
  };

  /// See like_nodes() for `margin`.
  FoldedGraph(const RelaxedGraph& graph, int margin);

  bool sets(int edge, int side) const {
    const Port& port = ports[edges[edge].ports[side]];
    return port.edge == edge && port.side == side;
  }
  int node_at(int edge, int side) const { return ports[edges[edge].ports[side]].node; }

  std::vector<Node> nodes;
  std::vector<Port> ports;
  std::vector<Edge> edges;
  std::vector<int> node_of;  ///< By node of the relaxed graph.
  std::vector<int> edge_of;  ///< By link.
};

/// A node with this many links is a hub: more than any within one layer has, so it is taken to serve every
/// layer.
constexpr int kLinksOfAHub = 32;

/// For each node, the first node of its class. A class is the nodes that stand at one place in a repeated
/// block: they have equal costs, and links of equal kinds in the same order. A node within `margin` links
/// of an irregularity, such as the end of a stack of layers, is alone.
std::vector<int> like_nodes(const RelaxedGraph& graph, int margin);

}  // namespace dtplan::column_generation
