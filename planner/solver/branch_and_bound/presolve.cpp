#include "planner/solver/branch_and_bound/presolve.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <vector>

#include "planner/solver/branch_and_bound/normal_form.h"
#include "planner/solver/core/effort.h"
#include "planner/solver/core/incidence.h"

namespace dtplan::solver {
namespace {

/// A sparse table: the least of any range of fixed values, in constant time.
class RangeMinimum {
 public:
  explicit RangeMinimum(std::vector<double> values) : levels_{std::move(values)} {
    for (size_t width = 1; width < levels_.back().size(); width *= 2) {
      const std::vector<double>& below = levels_.back();
      std::vector<double> level(below.size() - width);
      for (size_t i = 0; i < level.size(); ++i) level[i] = std::min(below[i], below[i + width]);
      levels_.push_back(std::move(level));
    }
  }

  /// Of [begin, end), which is not empty.
  double operator()(int begin, int end) const {
    const int level = std::bit_width(static_cast<unsigned>(end - begin)) - 1;
    return std::min(levels_[level][begin], levels_[level][end - (1 << level)]);
  }

 private:
  std::vector<std::vector<double>> levels_;
};

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Pruner {
 public:
  Pruner(const Problem& problem, const Incidence& incidence)
      : problem_(problem), incidence_(incidence), states_(problem.node_count()) {}

  std::optional<StateLists> run(double limit, double cutoff, const Effort& effort) {
    std::vector<double> room = problem_.reserved;
    for (double& bytes : room) bytes = limit - bytes;
    const RangeMinimum least_room(std::move(room));
    const double too_costly = std::min(cutoff - problem_.constant, problem_.prohibitive);
    std::vector<int> changed;
    for (int node = 0; node < problem_.node_count(); ++node) {
      std::vector<int>& states = states_[node];
      states.reserve(problem_.state_counts[node]);
      for (int state = 0; state < problem_.state_counts[node]; ++state) {
        if (unary(node)[state] < too_costly) states.push_back(state);
      }
      for (const int index : incidence_.usages(node)) {
        const Usage& usage = problem_.usages[index];
        if (!usage.bytes.is_unary()) continue;
        const double most = least_room(usage.begin, usage.end);
        std::erase_if(states, [&](int state) { return problem_.tables[usage.bytes.table](0, state) > most; });
      }
      if (states.empty()) return std::nullopt;
      if (count(states) < problem_.state_counts[node]) changed.push_back(node);
    }
    if (problem_.prohibitive != kInfinity && !drop_unsupported(std::move(changed))) return std::nullopt;
    // Reading the clock can cost more than pruning a small node.
    constexpr int kNodesBetweenClocks = 256;
    for (int node = 0; node < problem_.node_count(); ++node) {
      if (node % kNodesBetweenClocks == 0 && effort.is_out_of_time()) break;
      drop_dominated(node);
    }
    return std::move(states_);
  }

 private:
  const double* unary(int node) const { return problem_.tables[problem_.costs[node].table].row(0); }

  /// Arc consistency over the prohibited pairs.
  bool drop_unsupported(std::vector<int> changed) {
    std::vector<bool> is_listed(problem_.node_count());
    for (const int node : changed) is_listed[node] = true;
    for (size_t next = 0; next < changed.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows.
      const int node = changed[next];
      is_listed[node] = false;
      for (const int edge : incidence_.edges(node)) {
        const Side side(problem_, problem_.costs[edge], node);
        const auto is_unsupported = [&](int other) {
          return std::ranges::none_of(states_[node],
                                      [&](int own) { return side(own, other) < problem_.prohibitive; });
        };
        if (std::erase_if(states_[side.other()], is_unsupported) == 0) continue;
        if (states_[side.other()].empty()) return false;
        if (!is_listed[side.other()]) changed.push_back(side.other());
        is_listed[side.other()] = true;
      }
    }
    return true;
  }

  /// The most that changing `from` to `to` can add to a term.
  double worst_change(const Side& side, int from, int to) const {
    if (side.other() == Term::kUnary) return side(to, 0) - side(from, 0);
    double worst = -kInfinity;
    for (const int other : states_[side.other()]) {
      const double before = side(from, other);
      if (before < problem_.prohibitive) worst = std::max(worst, side(to, other) - before);
    }
    return worst;
  }

  /// Dead-end elimination by Goldstein's criterion: `to` dominates `from` if it never uses more memory, and
  ///
  ///     unary(to) - unary(from) + sum over edges of max over s of (edge(to, s) - edge(from, s)) <= 0
  ///
  /// The neighbours' states that suit `from` best, `witnesses_`, refute most pairs cheaply.
  bool dominates(int node, int to, int from) const {
    double change = unary(node)[to] - unary(node)[from];
    double at_least = change;
    for (size_t e = 0; e < edges_.size(); ++e)
      at_least += edges_[e](to, witnesses_[e]) - edges_[e](from, witnesses_[e]);
    if (at_least > 0) return false;
    for (const Side& usage : usages_) {
      if (worst_change(usage, from, to) > 0) return false;
    }
    for (const Side& edge : edges_) {
      const double worst = worst_change(edge, from, to);
      if (worst >= problem_.prohibitive / 2) return false;
      change += worst;
    }
    return change <= 0;
  }

  void drop_dominated(int node) {
    std::vector<int>& states = states_[node];
    if (states.size() == 1) return;
    edges_.clear();
    usages_.clear();
    for (const int edge : incidence_.edges(node)) edges_.emplace_back(problem_, problem_.costs[edge], node);
    for (const int usage : incidence_.usages(node))
      usages_.emplace_back(problem_, problem_.usages[usage].bytes, node);
    for (int index = count(states) - 1; index >= 0; --index) {
      const int from = states[index];
      witnesses_.clear();
      for (const Side& edge : edges_)
        witnesses_.push_back(
            std::ranges::min(states_[edge.other()], {}, [&](int other) { return edge(from, other); }));
      if (std::ranges::any_of(states, [&](int to) { return to != from && dominates(node, to, from); }))
        states.erase(states.begin() + index);
    }
  }

  const Problem& problem_;
  const Incidence& incidence_;
  StateLists states_;
  std::vector<Side> edges_, usages_;
  std::vector<int> witnesses_;
};

/// For a problem in normal form: the states of each node, without those that cannot fit, that cost `cutoff`
/// or more, that a neighbour prohibits, or that another state equals or beats in both cost and memory
/// whatever the neighbours do. Nothing if a node is left with none.
std::optional<StateLists> useful_states(const Problem& problem, const Incidence& incidence, double limit,
                                        double cutoff, const Effort& effort) {
  return Pruner(problem, incidence).run(limit, cutoff, effort);
}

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
  std::vector<int> leaders = indices(problem.node_count());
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
    // A round that removes under 1% of the states is not worth following with another.
    is_last = before - after < before / 100;
    result.problem = substitute(current, step, limit);
    result.steps.push_back(std::move(step));
  }
}

}  // namespace dtplan::solver
