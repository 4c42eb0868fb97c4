#pragma once

#include "planner/search/column_generation/dual_bound.h"

namespace dtplan::lazy {

/// For each folded node, a few states that look best, the best first. The first states make a plan whose
/// parts suit each other, though many states tie. Out of time, they are only each good by themselves.
std::vector<std::vector<int>> promising_states(const DualBound& dual, const solver::Effort& effort);

}  // namespace dtplan::lazy
