#include "planner/solver/branch_and_bound/presolve.h"

#include <numeric>

#include "planner/solver/branch_and_bound/normal_form.h"
#include "planner/solver/branch_and_bound/pruning.h"
#include "planner/solver/core/incidence.h"

namespace dtplan::solver {
namespace {

/// For each of the leader's states, the only state that the side's other node may take; empty if one allows
/// two.
std::vector<int> forced_states(const Side& side, const std::vector<int>& own, const std::vector<int>& others,
                               double prohibitive) {
  std::vector<int> forced;
  for (const int state : own) {
    int found = -1;
    for (const int other : others) {
      if (side(state, other) >= prohibitive) continue;
      if (found >= 0) return {};
      found = other;
    }
    forced.push_back(found < 0 ? others[0] : found);
  }
  return forced;
}

/// Keeps the listed states, and lets each node that a neighbour decides follow that neighbour.
Substitution merging(const Problem& problem, const Incidence& incidence, const StateLists& states) {
  Substitution result(problem.node_count());
  std::vector<bool> is_placed(problem.node_count());
  std::vector<int> leaders(problem.node_count());
  std::iota(leaders.begin(), leaders.end(), 0);
  // A node has at least as many states as any that it decides.
  std::ranges::stable_sort(leaders, {}, [&](int node) { return -count(states[node]); });
  std::vector<std::vector<int>> lists(problem.node_count());
  std::vector<int> leader_of(problem.node_count());
  for (const int leader : leaders) {
    if (is_placed[leader]) continue;
    is_placed[leader] = true;
    leader_of[leader] = leader;
    lists[leader] = states[leader];
    if (states[leader].size() == 1 || problem.prohibitive == std::numeric_limits<double>::infinity())
      continue;
    for (std::vector<int> open = {leader}; !open.empty();) {
      const int node = open.back();
      open.pop_back();
      for (const int edge : incidence.edges(node)) {
        const Side side(problem, problem.costs[edge], node);
        const int other = side.other();
        if (is_placed[other] || states[other].size() == 1) continue;
        lists[other] = forced_states(side, lists[node], states[other], problem.prohibitive);
        if (lists[other].empty()) continue;
        is_placed[other] = true;
        leader_of[other] = leader;
        open.push_back(other);
      }
    }
  }
  std::vector<int> source(problem.node_count(), Substitution::kFixed);
  for (int node = 0; node < problem.node_count(); ++node) {
    int& merged = source[leader_of[node]];
    if (merged == Substitution::kFixed && lists[node].size() > 1)
      merged = result.add_node(count(lists[node]));
    result.set(node, merged, lists[node]);
  }
  return result;
}

int total_states(const std::vector<int>& state_counts) {
  return std::reduce(state_counts.begin(), state_counts.end());
}

}  // namespace

Choice Presolved::project(const Choice& choice) const {
  const Substitution origin = composed();
  std::vector<std::vector<double>> clashes;
  for (const int states : problem.state_counts) clashes.emplace_back(states);
  for (int node = 0; node < count(choice); ++node) {
    if (origin.source(node) == Substitution::kFixed) continue;
    const std::vector<int>& states = origin.list(origin.list_of(node));
    for (size_t state = 0; state < states.size(); ++state)
      clashes[origin.source(node)][state] += states[state] == choice[node] ? 0 : 1;
  }
  Choice projected;
  for (const std::vector<double>& row : clashes) projected.push_back(argmin(row.data(), count(row)));
  return projected;
}

Substitution Presolved::composed() const {
  Substitution result = steps.back();
  for (auto step = steps.rbegin() + 1; step != steps.rend(); ++step) result = step->then(result);
  return result;
}

std::optional<Presolved> presolve(const Problem& problem, Substitution first, double limit, double cutoff,
                                  const Effort& effort, double& work) {
  work += 20 * (count(problem.costs) + count(problem.usages) + problem.time_steps);
  Presolved result{substitute(problem, first, limit), {}};
  result.steps.push_back(std::move(first));
  for (bool is_last = false;;) {
    const Problem& current = result.problem;
    if (current.constant >= std::min(cutoff, current.prohibitive) ||
        std::ranges::max(current.reserved) > limit)
      return std::nullopt;
    work +=
        400 * count(current.costs) + 100 * count(current.usages) + 100 * total_states(current.state_counts);
    if (is_last || effort.is_out_of_time()) return result;
    const Incidence incidence(current);
    const std::optional<StateLists> states = useful_states(current, incidence, limit, cutoff, effort);
    if (!states) return std::nullopt;
    if (effort.is_out_of_time()) return result;
    Substitution step = merging(current, incidence, *states);
    const int before = total_states(current.state_counts);
    const int after = total_states(step.state_counts());
    if (after == before) return result;
    is_last = before - after < before / 100;
    result.problem = substitute(current, step, limit);
    result.steps.push_back(std::move(step));
  }
}

}  // namespace dtplan::solver
