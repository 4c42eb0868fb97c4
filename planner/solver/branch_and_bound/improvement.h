#pragma once

#include <functional>
#include <optional>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/multipliers.h"

namespace dtplan::solver {

/// The best known of a problem.
struct Standing {
  std::optional<Choice> choice;  ///< It fits.
  double cost;                   ///< That of `choice`; with none, the least cost that is of no interest.
  double bound;                  ///< No choice that fits costs less.
  Multipliers multipliers;       ///< By original time steps.
};

/// Closes the gap of a problem in normal form from both sides: by branch and bound, and by searching
/// neighbourhoods of the best choice. `on_progress` is called from one thread at a time.
Standing improve(const Problem& problem, double limit, Standing start, const Goal& goal, const Effort& effort,
                 const std::function<void(const Standing&)>& on_progress);

}  // namespace dtplan::solver
