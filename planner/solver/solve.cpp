#include "planner/solver/solve.h"

#include <cmath>

#include "planner/base/log.h"
#include "planner/solver/branch_and_bound/improvement.h"
#include "planner/solver/branch_and_bound/presolve.h"
#include "planner/solver/lagrangian/layered_search.h"
#include "planner/solver/proxies.h"

namespace dtplan::solver {
namespace {

Solution solution_of(const Problem& problem, Choice choice, double limit, double bound,
                     Multipliers multipliers) {
  const double cost = problem.cost(choice);
  const double peak = problem.peak(choice);
  return {std::move(choice), cost, peak, std::min(bound, cost), peak <= limit, std::move(multipliers)};
}

/// More than any choice costs.
double cost_ceiling(const Problem& problem) {
  HashMap<int, double> dearest;
  double total = problem.constant + 1;
  for (const Term& term : problem.costs) {
    total += memoized(dearest, term.table, [&] {
      const Table& table = problem.tables[term.table];
      return *std::max_element(table.row(0), table.row(table.rows() - 1) + table.columns());
    });
  }
  return total * (1 + 1e-9);
}

/// About a hundred sweeps of message passing over the whole problem.
double least_useful_work(const Problem& problem) {
  constexpr double kWorkACell = 25;
  double cells = 1;
  for (const Term& term : problem.costs)
    cells += problem.tables[term.table].rows() * problem.tables[term.table].stride();
  return kWorkACell * cells;
}

/// Presolves, and searches for a choice that is cheaper than `best` and pays nothing prohibitive.
Solution search_deeply(const Problem& problem, const SolveOptions& options, const Goal& goal, Solution best) {
  const double limit = options.memory_limit;
  const double cutoff =
      std::min({best.fits ? best.cost : cost_ceiling(problem), options.cutoff, problem.prohibitive});
  double work = 0;
  // With no cutoff here, the best choice so far has a counterpart to search around.
  const std::optional<Presolved> presolved =
      presolve(problem, Substitution::keeping(problem.all_states()), limit, kUnlimited, options.effort, work);
  if (!presolved) {
    best.lower_bound = cutoff;
    return best;
  }
  if (options.effort.is_out_of_time()) return best;
  const Problem& smaller = presolved->problem;
  logging::debug("presolved to {} nodes and {} moments", smaller.node_count(), smaller.time_steps);
  Standing start{std::nullopt, cutoff, std::max(best.lower_bound, smaller.constant), best.multipliers};
  if (best.fits) {
    const Solution same = solution_of(smaller, presolved->project(best.choice), limit, 0, {});
    if (same.fits && same.cost <= cutoff) start = {same.choice, same.cost, start.bound, start.multipliers};
  }
  const auto lifted = [&](const Standing& standing) {
    Solution solution =
        standing.choice ? solution_of(problem, presolved->expand(*standing.choice), limit, 0, {}) : best;
    solution.lower_bound = std::min(standing.bound, standing.cost);
    solution.multipliers = standing.multipliers;
    solution.bound_lines = best.bound_lines;
    return solution;
  };
  Standing shown = start;
  Solution progress = lifted(start);
  const auto report = [&](const Standing& standing) {
    if (standing.cost < shown.cost) progress = lifted(shown = standing);
    progress.lower_bound = standing.bound;
    options.on_progress(progress);
  };
  return lifted(improve(smaller, limit, std::move(start), goal, options.effort,
                        options.on_progress ? report : std::function<void(const Standing&)>{}));
}

/// Each node's lightest state. If no usage involves two nodes, no choice has a lower peak.
Choice lightest_states(const Problem& problem) {
  std::vector<std::vector<double>> bytes;
  for (const int states : problem.state_counts) bytes.emplace_back(states);
  for (const Usage& usage : problem.usages) {
    std::vector<double>& sums = bytes[usage.bytes.column_node];
    for (int state = 0; state < count(sums); ++state)
      sums[state] += problem.tables[usage.bytes.table](0, state);
  }
  Choice choice;
  for (const std::vector<double>& sums : bytes) choice.push_back(argmin(sums.data(), count(sums)));
  return choice;
}

/// Prohibited pairs tie most nodes to a neighbour, and stall message passing until those are merged. So here
/// the presolve comes first.
Solution solve_with_prohibitions(const Problem& problem, const SolveOptions& options) {
  Solution best = solution_of(problem, lightest_states(problem), options.memory_limit, 0, {});
  best = search_deeply(problem, options, options.goal, std::move(best));
  if (!best.fits || best.cost < problem.prohibitive || options.effort.is_out_of_time()) return best;
  Problem lenient = problem;
  lenient.prohibitive = kUnlimited;
  return search_deeply(lenient, options, options.goal, std::move(best));
}

Solution solve_without_prohibitions(const Problem& problem, const SolveOptions& options) {
  Solution best = search_layers(problem, options);
  const Goal goal{problem.is_small() ? 0 : options.goal.gap, options.goal.work};
  const bool is_settled =
      best.fits ? best.cost - best.lower_bound <= goal.gap * best.cost : !problem.is_small();
  if (is_settled || best.lower_bound >= options.cutoff || goal.work < least_useful_work(problem) ||
      options.effort.is_out_of_time())
    return best;
  return search_deeply(problem, options, goal, std::move(best));
}

}  // namespace

Solution solve(const Problem& problem, const SolveOptions& options) {
  if (problem.prohibitive == kUnlimited) return solve_without_prohibitions(problem, options);
  if (const std::optional<WithoutProxies> plain = WithoutProxies::of(problem)) {
    Solution solution = solve_without_prohibitions(plain->problem(), options);
    if (solution.fits)
      return solution_of(problem, plain->expand(solution.choice), options.memory_limit, solution.lower_bound,
                         solution.multipliers);
  }
  return solve_with_prohibitions(problem, options);
}

}  // namespace dtplan::solver
