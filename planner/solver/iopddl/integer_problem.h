#pragma once

#include <functional>
#include <optional>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/problem.h"
#include "planner/solver/iopddl/integer_lists.h"

namespace dtplan::solver {

/// A problem as the IOPDDL contest states it, in exact integers.
struct IntegerProblem {
  /// The contest's way to forbid a strategy or a pair. It is added up like any other cost.
  static constexpr int64_t kForbidden = 1'000'000'000'000'000'000;

  struct Node {
    int costs, usages;  ///< In `lists`, with an entry for each strategy.
    int64_t begin, end;
  };
  struct Edge {
    int u, v;
    int costs;  ///< In `lists`, with v's strategy varying fastest.
  };
  IntegerLists lists;
  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::optional<Wide> usage_limit;

  int strategies(int node) const { return static_cast<int>(lists.size(nodes[node].costs)); }
  Wide cost(const Choice& choice) const;
  Wide peak(const Choice& choice) const;
};

struct IntegerSolution {
  Choice choice;  ///< If it does not fit, the one that needs the least memory.
  Wide cost = 0, peak = 0;
  Wide lower_bound = 0;  ///< No choice within the limit costs less.
  bool fits = false;
};

/// Stops once the bound is within the share `gap` of the cost. `on_progress` is told the best cost so far, if
/// there is one, and the bound.
IntegerSolution solve(const IntegerProblem& problem, const Effort& effort, double gap = 0,
                      const std::function<void(std::optional<Wide>, Wide)>& on_progress = {});

}  // namespace dtplan::solver
