#pragma once

#include "planner/problem/layer_runs.h"

namespace dtplan::column_generation {

/// Column generation, for meshes whose tables would be too large to fill. The columns are nodes' states.
///
/// 1. Pricing: message passing over all states, at some Lagrange multipliers, gives a bound for all plans and
/// each node's most promising states, which join its shortlist.
/// 2. Restricted master: the dense problem over the shortlists gives a plan, and better multipliers.
///
/// The two alternate until the gap is small or the budget of work is spent.
ShortlistSolution search_by_shortlists(const LayerRuns& runs, const solver::SolveOptions& options);

}  // namespace dtplan::column_generation
