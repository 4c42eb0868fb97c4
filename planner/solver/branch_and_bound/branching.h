#pragma once

#include <optional>
#include <vector>

#include "planner/solver/branch_and_bound/relaxation.h"
#include "planner/solver/core/cutting_planes.h"

/// Where to cut a branch, for each of the two reasons that its bound can fall short.
namespace dtplan::solver {

struct Split {
  int node = 0;
  std::vector<bool> is_first;  ///< By state. The first side is the more promising.
  double stake = 0;            ///< How much the cost varies with it.
};

/// Only a mixture of choices fits at the bound's cost: takes the node whose priced memory varies most over
/// the mixture, and parts its lighter states from its heavier.
std::optional<Split> split_by_memory(const Problem& problem, double limit, const CuttingPlanes& search);

/// No choice reaches the bound even at its multipliers: takes a node with many neighbours that the relaxation
/// is unsure of, and parts its best state from the rest.
Split split_by_doubt(const Problem& problem, const Relaxation& relaxation);

}  // namespace dtplan::solver
