#include "planner/search/column_generation/folded_graph.h"

#include <algorithm>

#include "planner/search/column_generation/like_nodes.h"

namespace dtplan::lazy {

FoldedGraph::FoldedGraph(const PricedGraph& graph, int margin) : node_of(graph.node_count()) {
  const std::vector<int> classes = like_nodes(graph, margin);
  for (int node = 0; node < graph.node_count(); ++node) {
    if (classes[node] == node) nodes.push_back({node});
  }
  std::ranges::stable_sort(nodes, {}, [&](const Node& node) { return graph.position(node.example); });
  for (int index = 0; index < count(nodes); ++index) node_of[nodes[index].example] = index;
  for (int node = 0; node < graph.node_count(); ++node)
    ++nodes[node_of[node] = node_of[classes[node]]].copies;

  // Like nodes' links are matched by their order. A node that is alone has a port for each edge.
  std::vector<int> links_seen(graph.node_count());
  HashMap<std::array<int, 5>, int> edge_ids;
  HashMap<std::array<int, 2>, int> shared_ports;
  const auto port_at = [&](int node, int order) {
    const auto added = [&] {
      nodes[node].ports.push_back(count(ports));
      ports.push_back({node});
      return count(ports) - 1;
    };
    return order == kNone ? added() : memoized(shared_ports, {node, order}, added);
  };
  for (const PricedGraph::Link& link : graph.links()) {
    const auto order_at = [&](int node) {
      return nodes[node_of[node]].copies == 1 ? kNone : links_seen[node]++;
    };
    const std::array key = {node_of[link.ends[0]], order_at(link.ends[0]), node_of[link.ends[1]],
                            order_at(link.ends[1]), link.kind};
    edge_of.push_back(memoized(edge_ids, key, [&] {
      edges.push_back({link.kind, {port_at(key[0], key[1]), port_at(key[2], key[3])}});
      return count(edges) - 1;
    }));
    ++edges[edge_of.back()].copies;
  }
  for (int edge = 0; edge < count(edges); ++edge) {
    for (int side = 0; side < 2; ++side) {
      Port& port = ports[edges[edge].ports[side]];
      if (port.edge != kNone && edges[port.edge].copies >= edges[edge].copies) continue;
      port = {port.node, nodes[port.node].copies == 1 ? edges[edge].copies : 1, edge, side};
    }
  }
}

}  // namespace dtplan::lazy
