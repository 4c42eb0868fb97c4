#pragma once

#include <functional>
#include <optional>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/multipliers.h"

namespace dtplan::solver {

/// The incumbent, which is the best choice known, and the best bound.
struct Standing {
  std::optional<Choice> choice;  ///< It fits.
  double cost;                   ///< That of `choice`; with none, the least cost that is of no interest.
  double bound;                  ///< No choice that fits costs less.
  Multipliers multipliers;       ///< By original time steps.
};

/// The deep search. Closes the gap of a problem in normal form from both sides: best-first branch and bound
/// raises the bound, and large-neighbourhood search lowers the cost. The tree's share of the work grows from
/// 20% to 90% as the neighbourhoods stop finding gains. `on_progress` is called from one thread at a time.
Standing improve(const Problem& problem, double limit, Standing start, const Goal& goal, const Effort& effort,
                 const std::function<void(const Standing&)>& on_progress);

}  // namespace dtplan::solver
