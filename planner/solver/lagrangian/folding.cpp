#include "planner/solver/lagrangian/folding.h"

#include <array>

namespace dtplan::solver {
namespace {

/// Colour refinement, stopped early: run to the end, it would tell every layer by its distance from the
/// first.
std::vector<uint64_t> colours_of(const PairwiseModel& model) {
  constexpr int kRadius = 3;
  std::vector<uint64_t> colours;
  for (const PairwiseModel::Node& node : model.nodes) colours.push_back(mix(1, node.table_id));
  for (int round = 0; round < kRadius; ++round) {
    std::vector<uint64_t> around(colours.size());
    for (const PairwiseModel::Edge& edge : model.edges) {
      around[edge.u] += mix(mix(2, edge.table_id), colours[edge.v]);
      around[edge.v] += mix(mix(3, edge.table_id), colours[edge.u]);
    }
    for (size_t node = 0; node < colours.size(); ++node) colours[node] = mix(colours[node], around[node]);
  }
  return colours;
}

}  // namespace

Folding::Folding(const PairwiseModel& whole) {
  folded_.constant = whole.constant;
  const std::vector<uint64_t> colours = colours_of(whole);
  HashMap<std::array<uint64_t, 2>, int> node_classes;
  for (size_t index = 0; index < colours.size(); ++index) {
    const PairwiseModel::Node& node = whole.nodes[index];
    node_class_.push_back(memoized(node_classes, {colours[index], static_cast<uint64_t>(node.table_id)}, [&] {
      folded_.nodes.push_back({node.costs, node.table_id, 0});
      return count(folded_.nodes) - 1;
    }));
    folded_.nodes[node_class_.back()].weight += node.weight;
  }
  HashMap<std::array<int, 3>, int> edge_classes;
  for (const PairwiseModel::Edge& edge : whole.edges) {
    const int u = node_class_[edge.u];
    const int v = node_class_[edge.v];
    if (u == v) {
      PairwiseModel::Node& node = folded_.nodes[u];
      node.costs = &merged_costs_.emplace_back(Table::filled(1, node.states(), [&](int, int state) {
        return (*node.costs)(0, state) + (*edge.from_u)(state, state) * edge.weight / node.weight;
      }));
      edge_class_.push_back(kInsideNode);
      continue;
    }
    edge_class_.push_back(memoized(edge_classes, {u, v, edge.table_id}, [&] {
      folded_.edges.push_back({u, v, edge.from_u, edge.from_v, edge.table_id, 0});
      return count(folded_.edges) - 1;
    }));
    folded_.edges[edge_class_.back()].weight += edge.weight;
  }
}

Choice Folding::project(const Choice& choice) const {
  Choice folded_choice(folded_.nodes.size());
  for (size_t node = 0; node < choice.size(); ++node) folded_choice[node_class_[node]] = choice[node];
  return folded_choice;
}

Choice Folding::lift(const Choice& folded_choice) const {
  Choice choice;
  for (const int node_class : node_class_) choice.push_back(folded_choice[node_class]);
  return choice;
}

void Folding::project(MessagePassing& whole, MessagePassing& folded) const {
  std::ranges::fill(folded.all_messages(), 0);
  for (int edge = 0; edge < count(edge_class_); ++edge) {
    if (edge_class_[edge] == kInsideNode) continue;
    const std::span<const double> source = whole.messages(edge);
    const std::span<double> mean = folded.messages(edge_class_[edge]);
    const double share = 1 / folded_.edges[edge_class_[edge]].weight;
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += share * source[i];
  }
}

void Folding::lift(MessagePassing& folded, MessagePassing& whole) const {
  for (int edge = 0; edge < count(edge_class_); ++edge) {
    if (edge_class_[edge] != kInsideNode)
      std::ranges::copy(folded.messages(edge_class_[edge]), whole.messages(edge).begin());
  }
}

}  // namespace dtplan::solver
