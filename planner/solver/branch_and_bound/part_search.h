#pragma once

#include <optional>

#include "planner/solver/branch_and_bound/bounding.h"
#include "planner/solver/branch_and_bound/pruning.h"

namespace dtplan::solver {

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
