#include "planner/problem/layer_runs.h"

#include <algorithm>
#include <cmath>

#include "planner/problem/like_layers.h"
#include "planner/solver/core/tied_problem.h"
#include "planner/solver/lagrangian/lagrangian_solver.h"

namespace dtplan {
namespace {

/// Splits each class of `leaders` by its members' shortlists.
std::vector<int> with_equal_lists(std::vector<int> leaders, const Shortlists& shortlists) {
  std::vector<std::vector<int>> firsts(shortlists.size());
  for (int node = 0; node < count(shortlists); ++node) {
    std::vector<int>& own = firsts[leaders[node]];
    const auto same =
        std::ranges::find_if(own, [&](int other) { return shortlists[other] == shortlists[node]; });
    leaders[node] = same != own.end() ? *same : own.emplace_back(node);
  }
  return leaders;
}

/// Constraint generation. The answer is in the whole problem's terms.
solver::Solution solve_tied(const solver::Problem& whole, const std::vector<int>& leaders,
                            solver::SolveOptions options) {
  // A peak that moves on after so many goes from layer to layer.
  constexpr int kMaxPeaks = 8;
  options.goal.work = 0;
  options.on_progress = nullptr;
  solver::TiedProblem tied(whole, leaders);
  tied.add_costs(whole.costs);
  const auto peak_of = [&](const solver::Choice& choice) {
    const std::vector<double> profile = whole.profile(choice);
    const auto peak = std::ranges::max_element(profile);
    return std::pair(*peak, static_cast<int>(peak - profile.begin()));
  };
  tied.watch(peak_of(solver::Choice(whole.node_count())).second);
  for (int round = 1;; ++round) {
    solver::Solution found = solver::solve(tied.problem(), options);
    for (int& time_step : found.multipliers.time_steps) time_step = tied.watched()[time_step];
    if (found.choice.empty()) return found;
    found.choice = tied.expand(found.choice);
    const auto [peak, time_step] = peak_of(found.choice);
    found.peak = peak;
    found.fits = peak <= options.memory_limit;
    if (found.fits || round == kMaxPeaks || !tied.watch(time_step)) return found;
  }
}

}  // namespace

LayerRuns::LayerRuns(const Formulation& formulation) : formulation_(formulation) {
  // A small problem is quickly solved whole.
  constexpr int kFewNodes = 4000, kLeastShrinking = 3;
  const int nodes = count(formulation.nodes());
  if (nodes < kFewNodes) return;
  leaders_ = like_layers(formulation, {}, kRuns);
  int classes = 0;
  for (int node = 0; node < nodes; ++node) classes += leaders_[node] == node ? 1 : 0;
  if (kLeastShrinking * classes > nodes) leaders_.clear();
}

ShortlistSolution LayerRuns::solve(const Shortlists& shortlists, const solver::SolveOptions& options,
                                   bool proves, const Formulation::Prices* prices) const {
  const solver::Problem whole = formulation_.problem(shortlists, options.effort.threads, {}, prices);
  ShortlistSolution found{{}, shortlists};
  solver::Solution& solution = found.solution;
  if (!leaders_.empty()) solution = solve_tied(whole, with_equal_lists(leaders_, shortlists), options);
  // A pipeline's memory is only estimated here, so the leanest tied choice tells as much as the leanest of
  // all.
  const bool is_settled = !leaders_.empty() && (solution.fits || solution.lower_bound >= options.cutoff ||
                                                formulation_.space().mesh().has_pipeline());
  if (!is_settled) {
    solution = solver::solve(whole, options);
  } else if (proves && solution.fits) {
    found.lines_of_runs = std::move(solution.bound_lines);
    const solver::Multipliers& multipliers = solution.multipliers;
    const double relaxed =
        (1 - 1e-12) * solver::LagrangianSolver(whole, options.effort)
                          .solve(multipliers.of_usages(whole), solver::LagrangianSolver::Depth::thorough)
                          .bound;
    solution.bound_lines = {{relaxed, multipliers.total()}};
    solution.lower_bound = 0;
    solution.lower_bound =
        std::min(solution.cost, std::ceil(solution.bound_within(options.memory_limit, 0) - 0.25));
  }
  renumber(shortlists, solution.choice);
  return found;
}

}  // namespace dtplan
