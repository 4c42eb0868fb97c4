#pragma once

#include <functional>
#include <vector>

#include "planner/solver/core/problem.h"
#include "tests/support/fixtures.h"

/// Random problems for the solver, and brute force.
namespace dtplan::test {

solver::Table random_table(Dice& dice, int rows, int columns, int bound);
/// Values are below 100. Edges may repeat or be loops, and some usages involve two nodes.
solver::Problem random_problem(Dice& dice, int nodes, int max_states, int edges);
/// Some edges come to tie one node to the other, and some lose pairs at random.
void prohibit_some_pairs(Dice& dice, solver::Problem& problem);
solver::Choice random_states(Dice& dice, const solver::Problem& problem);

void for_each_choice(const solver::Problem& problem, const std::function<void(const solver::Choice&)>& visit);
/// The cost and the peak of every choice.
using Outcomes = std::vector<std::pair<double, double>>;
Outcomes every_outcome(const solver::Problem& problem);
/// Infinite if nothing fits.
double least_cost(const Outcomes& outcomes, double limit);
double least_peak(const Outcomes& outcomes);

}  // namespace dtplan::test
