#include "planner/solver/branch_and_bound/pruning.h"

#include <numeric>

#include "planner/solver/branch_and_bound/range_minimum.h"

namespace dtplan::solver {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Pruner {
 public:
  Pruner(const Problem& problem, const Incidence& incidence)
      : problem_(problem), incidence_(incidence), states_(problem.node_count()) {}

  std::optional<StateLists> run(double limit, double cutoff, const Effort& effort) {
    std::vector<double> room = problem_.reserved;
    for (double& bytes : room) bytes = limit - bytes;
    const RangeMinimum least_room(std::move(room));
    const double too_dear = std::min(cutoff - problem_.constant, problem_.prohibitive);
    std::vector<int> changed;
    for (int node = 0; node < problem_.node_count(); ++node) {
      std::vector<int>& states = states_[node];
      states.reserve(problem_.state_counts[node]);
      for (int state = 0; state < problem_.state_counts[node]; ++state) {
        if (unary(node)[state] < too_dear) states.push_back(state);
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

  /// Goldstein's criterion. One neighbourhood, `witnesses_`, in which `from` is the cheaper rules most pairs
  /// out.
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

}  // namespace

std::optional<StateLists> useful_states(const Problem& problem, const Incidence& incidence, double limit,
                                        double cutoff, const Effort& effort) {
  return Pruner(problem, incidence).run(limit, cutoff, effort);
}

}  // namespace dtplan::solver
