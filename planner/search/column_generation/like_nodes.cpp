#include "planner/search/column_generation/like_nodes.h"

#include <algorithm>

namespace dtplan::lazy {
namespace {

constexpr int kMinAlike = 3;

/// Colour refinement in which rare differences split nothing. Plain refinement would end by telling every
/// layer by its distance from the first.
class Colouring {
 public:
  explicit Colouring(const PricedGraph& graph) : neighbours_(graph.node_count()) {
    std::vector<std::vector<int>> shapes(graph.node_count());
    for (const PricedGraph::Link& link : graph.links()) {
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

std::vector<int> like_nodes(const PricedGraph& graph, int margin) {
  constexpr int kMaxRounds = 64;
  Colouring colouring(graph);
  int rounds = 0;
  while (colouring.refine() && ++rounds < kMaxRounds) continue;
  return colouring.classes(margin);
}

}  // namespace dtplan::lazy
