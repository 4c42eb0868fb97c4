#include "planner/solver/solve.h"

#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "planner/base/log.h"
#include "planner/solver/branch_and_bound/improvement.h"
#include "planner/solver/branch_and_bound/presolve.h"
#include "planner/solver/core/incidence.h"
#include "planner/solver/core/problem.h"
#include "planner/solver/lagrangian/layered_search.h"

namespace dtplan::solver {
namespace {

/// A problem without its proxies. A proxy is a node that costs nothing, holds one usage, and is tied to one
/// or two others only by prohibited pairs. It is how a format with one usage a node says that a usage depends
/// on two.
class WithoutProxies {
 public:
  /// Nothing unless something is prohibited, and proxies account for all of it. `whole` must outlive the
  /// result.
  static std::optional<WithoutProxies> of(const Problem& whole);

  const Problem& problem() const { return problem_; }
  Choice expand(const Choice& choice) const;

 private:
  /// Its states are columns in each table.
  struct Proxy {
    int node;
    Usage usage;
    std::vector<Term> ties;
  };
  explicit WithoutProxies(const Problem& whole) : whole_(&whole) {}
  /// Given the states of the nodes that it is tied to. Negative if none is allowed.
  int lightest_state(const Proxy& proxy, int first, int last) const;
  /// Negative if the proxy prohibits some pair of its neighbours' states.
  int usage_table(const Proxy& proxy);
  bool build();

  const Problem* whole_;
  Problem problem_;
  std::vector<Proxy> proxies_;
  std::vector<int> new_node_;  ///< Negative for a proxy.
};

struct Contents {
  bool has_cost = false, has_prohibition = false;
};

std::vector<Contents> contents_of_tables(const Problem& problem) {
  std::vector<Contents> all;
  for (const Table& table : problem.tables) {
    Contents& contents = all.emplace_back();
    std::for_each(table.row(0), table.row(table.rows()), [&](double cell) {
      contents.has_cost |= cell > 0 && cell < problem.prohibitive;
      contents.has_prohibition |= cell >= problem.prohibitive;
    });
  }
  return all;
}

std::optional<WithoutProxies> WithoutProxies::of(const Problem& whole) {
  const std::vector<Contents> contents = contents_of_tables(whole);
  if (std::ranges::none_of(contents, &Contents::has_prohibition)) return std::nullopt;
  const Incidence incidence(whole);
  WithoutProxies result(whole);
  for (int node = 0; node < whole.node_count(); ++node) {
    std::vector<Term> ties;
    bool is_proxy =
        incidence.usages(node).size() == 1 && whole.usages[incidence.usages(node)[0]].bytes.is_unary();
    for (const int index : incidence.costs(node)) {
      const Term& term = whole.costs[index];
      const auto [has_cost, has_prohibition] = contents[term.table];
      const bool is_tie = !term.is_unary() && term.row_node < node && result.new_node_[term.row_node] >= 0;
      is_proxy = is_proxy && !has_cost && (is_tie || (term.is_unary() && !has_prohibition));
      if (is_proxy && is_tie) ties.push_back(term);
    }
    is_proxy = is_proxy && (ties.size() == 1 || ties.size() == 2);
    if (is_proxy) result.proxies_.push_back({node, whole.usages[incidence.usages(node)[0]], std::move(ties)});
    result.new_node_.push_back(is_proxy ? -1 : result.problem_.add_node(whole.state_counts[node]));
  }
  const bool prohibits = std::ranges::any_of(whole.costs, [&](const Term& term) {
    return result.new_node_[term.column_node] >= 0 && contents[term.table].has_prohibition;
  });
  if (result.proxies_.empty() || prohibits || !result.build()) return std::nullopt;
  return result;
}

int WithoutProxies::lightest_state(const Proxy& proxy, int first, int last) const {
  const Table& bytes = whole_->tables[proxy.usage.bytes.table];
  const double* from_first = whole_->tables[proxy.ties.front().table].row(first);
  const double* from_last = whole_->tables[proxy.ties.back().table].row(last);
  int best = -1;
  for (int state = 0; state < bytes.columns(); ++state) {
    if (from_first[state] + from_last[state] == 0 && (best < 0 || bytes(0, state) < bytes(0, best)))
      best = state;
  }
  return best;
}

int WithoutProxies::usage_table(const Proxy& proxy) {
  const bool is_pair = proxy.ties.size() == 2;
  bool is_whole = true;
  Table table = Table::filled(is_pair ? whole_->state_counts[proxy.ties.front().row_node] : 1,
                              whole_->state_counts[proxy.ties.back().row_node], [&](int i, int j) {
                                const int state = lightest_state(proxy, is_pair ? i : j, j);
                                is_whole &= state >= 0;
                                return whole_->tables[proxy.usage.bytes.table](0, std::max(state, 0));
                              });
  return is_whole ? problem_.add_table(std::move(table)) : -1;
}

bool WithoutProxies::build() {
  problem_.time_steps = whole_->time_steps;
  problem_.constant = whole_->constant;
  problem_.reserved = whole_->reserved;
  HashMap<int, int> copies;
  const auto copy = [&](const Term& term) {
    return Term{term.is_unary() ? Term::kUnary : new_node_[term.row_node], new_node_[term.column_node],
                memoized(copies, term.table, [&] { return problem_.add_table(whole_->tables[term.table]); })};
  };
  for (const Term& term : whole_->costs) {
    if (new_node_[term.column_node] >= 0) problem_.costs.push_back(copy(term));
  }
  for (const Usage& usage : whole_->usages) {
    if (new_node_[usage.bytes.column_node] >= 0)
      problem_.usages.push_back({copy(usage.bytes), usage.begin, usage.end});
  }
  HashMap<std::array<int, 3>, int> tables;
  for (const Proxy& proxy : proxies_) {
    const bool is_pair = proxy.ties.size() == 2;
    const int table = memoized(
        tables, {proxy.usage.bytes.table, is_pair ? proxy.ties.front().table : -1, proxy.ties.back().table},
        [&] { return usage_table(proxy); });
    if (table < 0) return false;
    const Term bytes{is_pair ? new_node_[proxy.ties.front().row_node] : Term::kUnary,
                     new_node_[proxy.ties.back().row_node], table};
    problem_.usages.push_back({bytes, proxy.usage.begin, proxy.usage.end});
  }
  return true;
}

Choice WithoutProxies::expand(const Choice& choice) const {
  Choice whole;
  for (const int node : new_node_) whole.push_back(node < 0 ? 0 : choice[node]);
  for (const Proxy& proxy : proxies_)
    whole[proxy.node] =
        lightest_state(proxy, whole[proxy.ties.front().row_node], whole[proxy.ties.back().row_node]);
  return whole;
}

Solution solution_of(const Problem& problem, Choice choice, double limit, double bound,
                     Multipliers multipliers) {
  const double cost = problem.cost(choice);
  const double peak = problem.peak(choice);
  return {std::move(choice), cost, peak, std::min(bound, cost), peak <= limit, std::move(multipliers)};
}

/// More than any choice costs.
double cost_ceiling(const Problem& problem) {
  HashMap<int, double> costliest;
  double total = problem.constant + 1;
  for (const Term& term : problem.costs) {
    total += memoized(costliest, term.table, [&] {
      const Table& table = problem.tables[term.table];
      return *std::max_element(table.row(0), table.row(table.rows() - 1) + table.columns());
    });
  }
  return total * (1 + 1e-9);
}

/// About a hundred sweeps of message passing over the whole problem.
double least_useful_work(const Problem& problem) {
  // A sweep costs a quarter of a unit of work a cell: see MessagePassing::sweep_work().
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
  logging::debug("presolved to {} nodes and {} time steps", smaller.node_count(), smaller.time_steps);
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
