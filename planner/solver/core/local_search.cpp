#include "planner/solver/core/local_search.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>
#include <vector>

namespace dtplan::solver {

/// A segment tree over the memory profile: adds to an interval in logarithmic time, and has the peak at its
/// root.
class PeakTree {
 public:
  explicit PeakTree(const std::vector<double>& profile)
      : leaves_(std::bit_ceil(profile.size())), added_(2 * leaves_), peak_(2 * leaves_) {
    std::ranges::copy(profile, peak_.begin() + static_cast<std::ptrdiff_t>(leaves_));
    for (size_t node = leaves_ - 1; node >= 1; --node) refresh(node);
  }

  double peak() const { return peak_[1]; }

  /// Adds `bytes` to time steps [begin, end).
  void add(int begin, int end, double bytes) {
    if (begin >= end) return;
    for (size_t low = leaves_ + begin, high = leaves_ + end; low < high; low /= 2, high /= 2) {
      if (low % 2 == 1) raise(low++, bytes);
      if (high % 2 == 1) raise(--high, bytes);
    }
    for (const size_t leaf : {leaves_ + begin, leaves_ + end - 1}) {
      for (size_t node = leaf / 2; node >= 1; node /= 2) refresh(node);
    }
  }

 private:
  void raise(size_t node, double bytes) {
    added_[node] += bytes;
    peak_[node] += bytes;
  }
  void refresh(size_t node) { peak_[node] = std::max(peak_[2 * node], peak_[2 * node + 1]) + added_[node]; }

  size_t leaves_;
  std::vector<double> added_, peak_;
};

/// A choice, with its memory profile kept up to date.
class LocalSearch::Walk {
 public:
  Walk(const LocalSearch& search, Choice start)
      : choice(std::move(start)),
        search_(search),
        problem_(search.problem_),
        memory_(problem_.profile(choice)) {}

  double peak() const { return memory_.peak(); }
  bool fits() const { return peak() <= search_.limit_; }

  double cost_around(int node) const {
    double total = 0;
    for (const int term : search_.incidence_.costs(node))
      total += problem_.value(problem_.costs[term], choice);
    return total;
  }

  /// cost_around() for each of the node's states.
  void costs_of_states(int node, std::vector<double>& costs) const {
    costs.assign(problem_.state_counts[node], 0);
    for (const int index : search_.incidence_.costs(node)) {
      const Term& term = problem_.costs[index];
      const Table& table = problem_.tables[term.table];
      if (term.row_node == node) {
        const bool is_diagonal = term.column_node == node;
        for (int state = 0; state < count(costs); ++state)
          costs[state] += table(state, is_diagonal ? state : choice[term.column_node]);
      } else {
        const double* row = table.row(term.is_unary() ? 0 : choice[term.row_node]);
        for (int state = 0; state < count(costs); ++state) costs[state] += row[state];
      }
    }
  }

  /// Returns the change in cost.
  double set(int node, int state) {
    const double cost_before = cost_around(node);
    const int previous = choice[node];
    for (const int index : search_.incidence_.usages(node)) {
      const Usage& usage = problem_.usages[index];
      choice[node] = previous;
      const double before = problem_.value(usage.bytes, choice);
      choice[node] = state;
      const double change = problem_.value(usage.bytes, choice) - before;
      if (change != 0) memory_.add(usage.begin, usage.end, change);
    }
    choice[node] = state;
    return cost_around(node) - cost_before;
  }

  double set(const std::vector<int>& nodes, const Choice& source) {
    double change = 0;
    for (const int node : nodes) change += set(node, source[node]);
    return change;
  }

  Choice choice;

 private:
  const LocalSearch& search_;
  const Problem& problem_;
  PeakTree memory_;
};

std::vector<std::vector<int>> LocalSearch::differences(const Choice& a, const Choice& b) const {
  std::vector<std::vector<int>> groups;
  std::vector<bool> seen(a.size());
  for (int start = 0; start < count(a); ++start) {
    if (seen[start] || a[start] == b[start]) continue;
    std::vector<int> group;
    const auto join = [&](int node) {
      if (node == Term::kUnary || seen[node] || a[node] == b[node]) return;
      seen[node] = true;
      group.push_back(node);
    };
    join(start);
    for (size_t next = 0; next < group.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows.
      for (const int term : incidence_.costs(group[next])) {
        join(problem_.costs[term].row_node);
        join(problem_.costs[term].column_node);
      }
    }
    groups.push_back(std::move(group));
  }
  return groups;
}

/// A group lists its nodes outwards from the first, so either end of it is a run of whole layers.
void LocalSearch::take_best_end(Walk& walk, std::vector<int> group, const Choice& donor) {
  // A smaller group is less than a layer, and polish() finds what part of it could save.
  constexpr int kMinToCut = 8;
  if (count(group) < kMinToCut) return;
  const Choice base = walk.choice;
  std::vector<int> best;
  double best_change = 0;
  for (int end = 0; end < 2; ++end) {
    double change = 0;
    int length = 0;
    for (int taken = 0; taken < count(group); ++taken) {
      change += walk.set(group[taken], donor[group[taken]]);
      if (change >= best_change || !walk.fits()) continue;
      best_change = change;
      length = taken + 1;
    }
    if (length > 0) best.assign(group.begin(), group.begin() + length);
    walk.set(group, base);
    std::ranges::reverse(group);
  }
  walk.set(best, donor);
}

Choice LocalSearch::recombine(const Choice& base, const Choice& donor) const {
  const std::vector<std::vector<int>> groups = differences(base, donor);
  Walk walk(*this, base);
  const double peak_before = walk.peak();
  std::vector<std::pair<double, int>> offers;
  for (int index = 0; index < count(groups); ++index) {
    const double change = walk.set(groups[index], donor);
    if (change < 0) offers.emplace_back(change / std::max(walk.peak() - peak_before, 0.5), index);
    walk.set(groups[index], base);
  }
  std::ranges::sort(offers);
  for (const auto& offer : offers) {
    walk.set(groups[offer.second], donor);
    if (walk.fits()) continue;
    walk.set(groups[offer.second], base);
    take_best_end(walk, groups[offer.second], donor);
  }
  return std::move(walk.choice);
}

Choice LocalSearch::polish(Choice choice) const {
  // A pass only follows up the changes of the one before, so later ones gain little.
  constexpr int kMaxPasses = 3;
  Walk walk(*this, std::move(choice));
  // A node that has no cheaper state has none until a neighbour changes.
  std::vector<bool> may_gain(problem_.node_count(), true);
  std::vector<double> costs;
  bool improved = true;
  for (int pass = 0; pass < kMaxPasses && std::exchange(improved, false); ++pass) {
    for (int node = 0; node < problem_.node_count(); ++node) {
      if (!may_gain[node]) continue;
      may_gain[node] = false;
      walk.costs_of_states(node, costs);
      for (int state = 0; state < count(costs); ++state) {
        const int kept = walk.choice[node];
        if (costs[state] >= costs[kept]) continue;
        may_gain[node] = true;
        walk.set(node, state);
        if (!walk.fits()) {
          walk.set(node, kept);
          continue;
        }
        improved = true;
        for (const int index : incidence_.costs(node)) {
          const Term& term = problem_.costs[index];
          may_gain[term.column_node] = true;
          if (!term.is_unary()) may_gain[term.row_node] = true;
        }
      }
    }
  }
  return std::move(walk.choice);
}

}  // namespace dtplan::solver
