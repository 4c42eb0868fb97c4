#pragma once

#include <optional>
#include <vector>

#include "planner/solver/core/effort.h"
#include "planner/solver/core/incidence.h"

namespace dtplan::solver {

using StateLists = std::vector<std::vector<int>>;

/// For a problem in normal form: the states of each node, without those that cannot fit, that cost `cutoff`
/// or more, that a neighbour prohibits, or that another state equals or beats in both cost and memory
/// whatever the neighbours do. Nothing if a node is left with none.
std::optional<StateLists> useful_states(const Problem& problem, const Incidence& incidence, double limit,
                                        double cutoff, const Effort& effort);

}  // namespace dtplan::solver
