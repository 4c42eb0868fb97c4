#include "planner/search/column_generation/folded_graph.h"

#include <algorithm>

namespace dtplan::column_generation {

FoldedGraph::FoldedGraph(const RelaxedGraph& graph, int margin) : node_of(graph.node_count()) {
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
      return solver::push_indexed(ports, {node});
    };
    return order == kNone ? added() : memoized(shared_ports, {node, order}, added);
  };
  for (const RelaxedGraph::Link& link : graph.links()) {
    const auto order_at = [&](int node) {
      return nodes[node_of[node]].copies == 1 ? kNone : links_seen[node]++;
    };
    const std::array key = {node_of[link.ends[0]], order_at(link.ends[0]), node_of[link.ends[1]],
                            order_at(link.ends[1]), link.kind};
    edge_of.push_back(memoized(edge_ids, key, [&] {
      return solver::push_indexed(edges, {link.kind, {port_at(key[0], key[1]), port_at(key[2], key[3])}});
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

namespace {

/// Fewer like nodes than this are an irregularity, such as the first and the last layer, and not a repeat.
constexpr int kMinAlike = 3;

/// Colour refinement in which rare differences split nothing. Plain refinement would end by telling every
/// layer by its distance from the first.
class Colouring {
 public:
  explicit Colouring(const RelaxedGraph& graph) : neighbours_(graph.node_count()) {
    std::vector<std::vector<int>> shapes(graph.node_count());
    for (const RelaxedGraph::Link& link : graph.links()) {
      for (int side = 0; side < 2; ++side) {
        shapes[link.ends[side]].push_back(2 * link.kind + side);
        neighbours_[link.ends[side]].push_back(link.ends[1 - side]);
      }
    }
    HashMap<std::vector<int>, int> firsts;
    for (int node = 0; node < graph.node_count(); ++node) {
      shapes[node].push_back(graph.costs_id(node));
      colours_.push_back(
          count(neighbours_[node]) >= kLinksOfAHub ? node : firsts.emplace(shapes[node], node).first->second);
    }
  }

  /// Returns whether any colour was split.
  bool refine() {
    const int nodes = count(colours_);
    HashMap<uint64_t, int> firsts;
    std::vector<int> groups(nodes);
    std::vector<int> sizes(nodes);
    std::vector<std::vector<int>> large_groups(nodes);  // By colour.
    for (int node = 0; node < nodes; ++node) {
      uint64_t key = mix(0, colours_[node]);
      for (const int neighbour : neighbours_[node]) key = mix(key, colours_[neighbour]);
      groups[node] = firsts.try_emplace(key, node).first->second;
      if (++sizes[groups[node]] == kMinAlike) large_groups[colours_[node]].push_back(groups[node]);
    }
    is_odd_.assign(nodes, false);
    for (int node = 0; node < nodes; ++node) {
      if (sizes[groups[node]] >= kMinAlike) continue;
      is_odd_[node] = true;
      const std::vector<int>& large = large_groups[colours_[node]];
      groups[node] = large.empty()
                         ? colours_[node]
                         : std::ranges::max(large, {}, [&](int group) { return likeness(node, group); });
    }
    colours_ = std::move(groups);
    return std::ranges::any_of(large_groups, [](const std::vector<int>& large) { return large.size() > 1; });
  }

  std::vector<int> classes(int margin) const {
    std::vector<bool> is_alone = is_odd_;
    for (int step = 0; step < margin; ++step) {
      const std::vector<bool> before = is_alone;
      for (int node = 0; node < count(colours_); ++node) {
        if (!before[node] || count(neighbours_[node]) >= kLinksOfAHub) continue;
        for (const int neighbour : neighbours_[node]) is_alone[neighbour] = true;
      }
    }
    std::vector<int> firsts(colours_.size(), kNone);
    std::vector<int> classes;
    for (int node = 0; node < count(colours_); ++node) {
      int& first = firsts[colours_[node]];
      if (!is_alone[node] && first == kNone) first = node;
      classes.push_back(is_alone[node] ? node : first);
    }
    return classes;
  }

 private:
  int likeness(int a, int b) const {
    int same = 0;
    for (size_t port = 0; port < neighbours_[a].size(); ++port)
      same += colours_[neighbours_[a][port]] == colours_[neighbours_[b][port]] ? 1 : 0;
    return same;
  }

  std::vector<std::vector<int>> neighbours_;
  std::vector<int> colours_;  ///< A colour is named by a node that has had it.
  std::vector<bool> is_odd_;
};

}  // namespace

std::vector<int> like_nodes(const RelaxedGraph& graph, int margin) {
  // A guard: refinement normally ends by itself, once no colour splits.
  constexpr int kMaxRounds = 64;
  Colouring colouring(graph);
  int rounds = 0;
  while (colouring.refine() && ++rounds < kMaxRounds) continue;
  return colouring.classes(margin);
}

}  // namespace dtplan::column_generation
