#pragma once

#include "planner/solver/branch_and_bound/part_search.h"

namespace dtplan::solver {

/// Finds a choice that fits by raising the price of every overflow, faster and faster, until none is left. It
/// pays no heed to the bound, so it needs far fewer rounds than a search for the best multipliers. `problem`
/// is in normal form, and `start` is by original time steps.
Finding escalate_multipliers(const Problem& problem, double limit, const Multipliers& start, uint64_t seed,
                             const Effort& effort);

}  // namespace dtplan::solver
