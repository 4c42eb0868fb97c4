#pragma once

#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// For each node, some of its states, ascending.
using StateLists = std::vector<std::vector<int>>;

/// Gives each node of a problem as a function of one node of a smaller problem, or as a constant. Dropping
/// states, fixing nodes and merging nodes are all substitutions.
class Substitution {
 public:
  static constexpr int kFixed = -1;

  explicit Substitution(int nodes) : sources_(nodes, {kFixed, 0}) { list_id({0}); }
  /// Keeps the listed states of each node. A node that is left with one is fixed.
  static Substitution keeping(const std::vector<std::vector<int>>& states);

  int add_node(int states);
  /// `node` takes `states[s]` when the new node `source` takes s. With kFixed, `states` has one entry.
  void set(int node, int source, const std::vector<int>& states) {
    sources_[node] = {source, list_id(states)};
  }

  int source(int node) const { return sources_[node].node; }
  /// Equal lists have equal ids.
  int list_of(int node) const { return sources_[node].list; }
  const std::vector<int>& list(int id) const { return lists_[id]; }
  const std::vector<int>& state_counts() const { return state_counts_; }

  Choice expand(const Choice& smaller) const;
  /// This, followed by a substitution of the smaller problem.
  Substitution then(const Substitution& next) const;

 private:
  struct Source {
    int node, list;
  };
  int list_id(const std::vector<int>& states);

  std::vector<Source> sources_;
  std::vector<int> state_counts_;
  std::vector<std::vector<int>> lists_;
  HashMap<std::vector<int>, int> list_ids_;
};

}  // namespace dtplan::solver
