#pragma once

#include <span>
#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// For each node, the indices of the terms that involve it.
class Incidence {
 public:
  explicit Incidence(const Problem& problem)
      : costs_(problem.node_count(), count(problem.costs), [&](int index) { return problem.costs[index]; }),
        usages_(problem.node_count(), count(problem.usages),
                [&](int index) { return problem.usages[index].bytes; }) {}

  std::span<const int> costs(int node) const { return costs_.of(node); }
  /// In normal form: the costs without the unary one.
  std::span<const int> edges(int node) const { return costs(node).subspan(1); }
  std::span<const int> usages(int node) const { return usages_.of(node); }

 private:
  struct Lists {
    template <class TermAt>
    Lists(int nodes, int terms, TermAt term_at) : starts(nodes + 2) {
      const auto each_end = [&](auto visit) {
        for (int index = 0; index < terms; ++index) {
          const Term term = term_at(index);
          visit(term.column_node, index);
          if (!term.is_unary() && term.row_node != term.column_node) visit(term.row_node, index);
        }
      };
      each_end([&](int node, int) { ++starts[node + 2]; });
      for (int node = 0; node < nodes; ++node) starts[node + 2] += starts[node + 1];
      items.resize(starts.back());
      each_end([&](int node, int index) { items[starts[node + 1]++] = index; });
    }
    std::span<const int> of(int node) const {
      return std::span(items).subspan(starts[node], starts[node + 1] - starts[node]);
    }

    std::vector<int> starts, items;
  };
  Lists costs_, usages_;
};

/// A term of two nodes, as one of them sees it.
class Side {
 public:
  Side(const Problem& problem, const Term& term, int node)
      : cells_(problem.tables[term.table].row(0)),
        other_(term.row_node == node ? term.column_node : term.row_node),
        own_step_(term.row_node == node ? problem.tables[term.table].stride() : 1),
        other_step_(term.row_node == node ? 1 : problem.tables[term.table].stride()) {}

  /// Term::kUnary for a unary term, whose other state is always 0.
  int other() const { return other_; }
  double operator()(int own_state, int other_state) const {
    return cells_[own_state * own_step_ + other_state * other_step_];
  }

 private:
  const double* cells_;
  int other_;
  int own_step_, other_step_;
};

}  // namespace dtplan::solver
