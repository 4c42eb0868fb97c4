#pragma once

#include <optional>
#include <vector>

#include "planner/solver/branch_and_bound/bounding.h"

namespace dtplan::solver {

/// Branch and bound under the true memory limit, lowest bound first, so that the bound of the whole rises as
/// it goes.
class TreeSearch {
 public:
  /// Starts with one branch, the whole problem. `multipliers` are by original time steps.
  TreeSearch(const Problem& problem, Multipliers multipliers, double bound);

  /// Whether the open branches take so much memory that no more should be split.
  bool is_full() const;
  /// No choice in an open branch costs less.
  double bound() const;
  size_t open_branches() const { return open_.size(); }

  /// The open branch with the lowest bound, unless all have reached `cutoff`.
  std::optional<Branch> take(double cutoff);
  void put(Branch branch);

 private:
  std::vector<Branch> open_;  ///< A heap.
};

}  // namespace dtplan::solver
