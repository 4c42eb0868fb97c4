#pragma once

#include <optional>

#include "planner/solver/problem.h"

namespace dtplan::solver {

struct ExhaustiveResult {
  std::optional<Choice> choice;  ///< The cheapest found that fits and costs less than the cutoff.
  bool is_complete = false;      ///< Nothing cheaper exists.
};

/// A depth-first search under the true memory limit, with a fixed budget of work.
/// It closes the gap that prices leave on small problems, and returns at once on large ones.
ExhaustiveResult branch_and_bound(const Problem& problem, double limit, double cutoff);

}  // namespace dtplan::solver
