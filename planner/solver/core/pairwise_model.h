#pragma once

#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// A problem with no memory limit, over tables that something else owns.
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
