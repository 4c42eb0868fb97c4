#include "tests/support/problems.h"

#include "planner/solver/solve.h"

namespace dtplan::test {

using namespace solver;

Table random_table(Dice& dice, int rows, int columns, int bound) {
  return Table::filled(rows, columns, [&](int, int) { return dice.below(bound); });
}

Problem random_problem(Dice& dice, int nodes, int max_states, int edges) {
  Problem problem;
  problem.time_steps = 6;
  for (int node = 0; node < nodes; ++node) problem.add_node(dice.between(1, max_states));
  const auto term = [&](int row, int column) {
    const int rows = row == Term::kUnary ? 1 : problem.state_counts[row];
    return Term{row, column, problem.add_table(random_table(dice, rows, problem.state_counts[column], 100))};
  };
  for (int node = 0; node < nodes; ++node) {
    problem.costs.push_back(term(Term::kUnary, node));
    const int begin = dice.below(problem.time_steps);
    problem.usages.push_back({term(dice.below(3) == 0 ? dice.below(nodes) : Term::kUnary, node), begin,
                              dice.between(begin, problem.time_steps)});
  }
  for (int edge = 0; edge < edges; ++edge) {
    const int row = dice.below(nodes);
    problem.costs.push_back(term(row, dice.below(nodes)));
  }
  return problem;
}

void prohibit_some_pairs(Dice& dice, Problem& problem) {
  problem.prohibitive = 1 << 20;
  for (Term& term : problem.costs) {
    if (term.is_unary() || dice.below(2) == 0) continue;
    const Table& table = problem.tables[term.table];
    const bool is_tie = dice.below(2) == 0;
    const int shift = dice.below(table.columns());
    term.table = problem.add_table(Table::filled(table.rows(), table.columns(), [&](int i, int j) {
      const bool is_allowed = is_tie ? j == (i + shift) % table.columns() : dice.below(4) > 0;
      return is_allowed ? table(i, j) : problem.prohibitive;
    }));
  }
}

Choice random_states(Dice& dice, const Problem& problem) {
  Choice choice;
  for (const int states : problem.state_counts) choice.push_back(dice.below(states));
  return choice;
}

void for_each_choice(const Problem& problem, const std::function<void(const Choice&)>& visit) {
  Choice choice(problem.node_count());
  int node = 0;
  do {
    visit(choice);
    for (node = 0; node < problem.node_count() && ++choice[node] == problem.state_counts[node]; ++node)
      choice[node] = 0;
  } while (node < problem.node_count());
}

Outcomes every_outcome(const Problem& problem) {
  Outcomes outcomes;
  for_each_choice(problem, [&](const Choice& choice) {
    outcomes.emplace_back(problem.cost(choice), std::ranges::max(problem.profile(choice)));
  });
  return outcomes;
}

double least_cost(const Outcomes& outcomes, double limit) {
  double best = kUnlimited;
  for (const auto& [cost, peak] : outcomes) best = peak <= limit ? std::min(best, cost) : best;
  return best;
}

double least_peak(const Outcomes& outcomes) {
  return std::ranges::min(outcomes, {}, &Outcomes::value_type::second).second;
}

}  // namespace dtplan::test
