#pragma once

#include <limits>
#include <numeric>
#include <unordered_map>
#include <vector>

#include "planner/base/arithmetic.h"
#include "planner/solver/core/table.h"

namespace dtplan::solver {

/// A state for each node.
using Choice = std::vector<int>;

/// 0, 1, ..., size - 1.
inline std::vector<int> indices(size_t size) {
  std::vector<int> all(size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

/// Appends `item`, and returns its index.
template <class List>
int push_indexed(List& list, typename List::value_type item) {
  list.push_back(std::move(item));
  return count(list) - 1;
}

/// Adds `state` to an ascending list that lacks it.
inline void insert_sorted(std::vector<int>& states, int state) {
  const auto place = std::ranges::lower_bound(states, state);
  if (place == states.end() || *place != state) states.insert(place, state);
}

/// A function of the states of one node or two.
struct Term {
  static constexpr int kUnary = -1;
  int row_node = kUnary;
  int column_node = 0;
  int table = 0;

  bool is_unary() const { return row_node == kUnary; }
};

/// Memory that is in use during time steps [begin, end).
struct Usage {
  Term bytes;
  int begin = 0;
  int end = 0;
};

/// A pairwise min-sum problem (MAP inference in a Markov random field) with a knapsack constraint at each
/// time step:
///
///     minimise    cost(x) = constant + sum of costs[i](x)
///     subject to  profile_t(x) = reserved[t] + sum of the usages live at t <= limit, for every t
///
/// where x picks one state for each node. Values are whole numbers, and not negative.
struct Problem {
  std::vector<int> state_counts;
  std::vector<Table> tables;
  std::vector<Term> costs;
  std::vector<Usage> usages;
  int time_steps = 1;
  double constant = 0;             ///< A cost that every choice has.
  std::vector<double> reserved{};  ///< By time step, if not empty: memory that every choice has in use.
  std::vector<int> original_time_steps{};  ///< If some were dropped: what each one was at first.
  /// A cost that is more than all smaller ones can add up to. It is paid only if nothing else fits.
  double prohibitive = std::numeric_limits<double>::infinity();

  int node_count() const { return count(state_counts); }
  /// Whether an exact answer is likely to cost no time that a user would notice.
  bool is_small() const { return node_count() <= 64; }
  std::vector<std::vector<int>> all_states() const;
  int add_node(int states);
  /// Equal tables get one id. That is how the solver knows a repeated block when it sees one.
  int add_table(Table table);

  double value(const Term& term, const Choice& choice) const {
    return tables[term.table](term.is_unary() ? 0 : choice[term.row_node], choice[term.column_node]);
  }
  double cost(const Choice& choice) const;
  /// The memory in use at each time step.
  std::vector<double> profile(const Choice& choice) const;
  double peak(const Choice& choice) const { return std::ranges::max(profile(choice)); }

  /// The problem in which each node has only the states listed for it, renumbered; an empty list keeps all.
  Problem restricted(const std::vector<std::vector<int>>& allowed) const;

 private:
  std::unordered_multimap<uint64_t, int> table_ids_;
};

/// A problem with no memory limit, over tables that something else owns. Its objective is called its energy.
/// A weight says how many copies of a node or an edge it stands for.
struct PairwiseModel {
  struct Node {
    const Table* costs;
    int table_id;
    double weight = 1;

    int states() const { return costs->columns(); }
  };
  struct Edge {
    int u, v;
    const Table* from_u;  ///< Its rows are u's states.
    const Table* from_v;  ///< The same, transposed.
    int table_id;
    double weight = 1;
  };
  std::vector<Node> nodes;
  std::vector<Edge> edges;
  double constant = 0;

  double energy(const Choice& choice) const {
    double total = constant;
    for (size_t node = 0; node < nodes.size(); ++node)
      total += nodes[node].weight * (*nodes[node].costs)(0, choice[node]);
    for (const Edge& edge : edges) total += edge.weight * (*edge.from_u)(choice[edge.u], choice[edge.v]);
    return total;
  }
};

}  // namespace dtplan::solver
