#pragma once

#include <string>

#include "planner/problem/layer_runs.h"

namespace dtplan {

/// Searches all states. Its bound holds for every plan.
ShortlistSolution solve_freely(const LayerRuns& runs, const solver::SolveOptions& options);

/// The states that a strategy other than "auto" leaves: for "eager" and "random", one a node.
Shortlists states_for(const Formulation& formulation, const std::string& strategy, uint64_t seed);
/// The states of each preset that differs from the others on this mesh, and whose inputs alone fit.
std::vector<Shortlists> states_of_presets(const Formulation& formulation, double memory_limit);

/// `lists`, and the states of `choice` too.
Shortlists with_states(Shortlists lists, const solver::Choice& choice);
/// The states in which to look for a leaner plan than `choice`: the shortlists `found` of the free search,
/// and the states of the fully sharded presets. Like layers, as `leaders` gives them, get the same lists.
Shortlists states_near(const Formulation& formulation, const Shortlists& found, const solver::Choice& choice,
                       const std::vector<int>& leaders);

/// Spends the time that a time limit has left on the problem that gave the plan.
void improve_until_deadline(const Formulation& formulation, bool is_free, solver::SolveOptions options,
                            ShortlistSolution& found);

}  // namespace dtplan
