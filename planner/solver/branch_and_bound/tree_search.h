#pragma once

#include <optional>
#include <vector>

#include "planner/solver/branch_and_bound/bounding.h"
#include "planner/solver/branch_and_bound/substitution.h"
#include "planner/solver/core/effort.h"
#include "planner/solver/core/incidence.h"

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

/// What a search of a part of the problem found.
struct Finding {
  std::optional<Choice> choice;  ///< It fits.
  bool is_complete = false;      ///< The part holds nothing cheaper than the choice, or else than the cutoff.
  double work = 0;
  std::vector<Choice> near_misses{};  ///< Those of the whole part.
};

/// Searches the choices that use only `states` by branch and bound, until it has done about `budget` work.
/// `multipliers` are where to start, by original time steps.
Finding search_part(const Problem& problem, const StateLists& states, const Multipliers& multipliers,
                    double budget, BoundingOptions options);

}  // namespace dtplan::solver
