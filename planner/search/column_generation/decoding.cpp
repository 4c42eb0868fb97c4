#include "planner/search/column_generation/decoding.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <queue>

namespace dtplan::lazy {
namespace {

/// Adds the `wanted` states of least score that `states` lacks.
void add_least(const std::vector<double>& scores, int wanted, std::vector<int>& states) {
  std::vector<int> ranked(scores.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  const auto last = ranked.begin() + std::min(wanted, count(ranked));
  std::ranges::partial_sort(ranked, last, {}, [&](int state) { return std::pair(scores[state], state); });
  std::copy_if(ranked.begin(), last, std::back_inserter(states),
               [&](int state) { return std::ranges::count(states, state) == 0; });
}

/// Each node comes once it is the one most heavily tied to those before it, so that a tie among its states is
/// settled by the largest tensors.
std::vector<int> decision_order(const PricedGraph& priced, const FoldedGraph& folded) {
  const auto weight = [&](int edge) {
    return folded.edges[edge].copies * priced.bytes(folded.edges[edge].kind);
  };
  std::vector<std::vector<std::pair<double, int>>> ties(folded.nodes.size());
  std::vector<std::pair<double, int>> starts;
  for (int edge = 0; edge < count(folded.edges); ++edge) {
    for (int side = 0; side < 2; ++side)
      ties[folded.node_at(edge, side)].emplace_back(weight(edge), -folded.node_at(edge, 1 - side));
  }
  for (int node = 0; node < count(ties); ++node)
    starts.emplace_back(ties[node].empty() ? 0 : std::ranges::max(ties[node]).first, -node);
  std::ranges::sort(starts, std::greater());

  std::vector<int> order;
  std::vector<bool> is_placed(ties.size());
  std::priority_queue<std::pair<double, int>> frontier;
  for (const auto& start : starts) {
    for (frontier.push(start); !frontier.empty();) {
      const int node = -frontier.top().second;
      frontier.pop();
      if (is_placed[node]) continue;
      is_placed[node] = true;
      order.push_back(node);
      for (const auto& tie : ties[node]) frontier.push(tie);
    }
  }
  return order;
}

}  // namespace

std::vector<std::vector<int>> promising_states(const DualBound& dual, const solver::Effort& effort) {
  constexpr int kByRegret = 6;
  const FoldedGraph& folded = dual.folded();
  std::vector<std::vector<int>> states(folded.nodes.size());
  std::vector<double> offers;
  std::vector<double> given;
  for (const int node : decision_order(dual.priced(), folded)) {
    std::vector<double> scores = dual.priced().costs(folded.nodes[node].example);
    for (const int index : folded.nodes[node].ports) {
      const FoldedGraph::Port& port = folded.ports[index];
      const int other = folded.node_at(port.edge, 1 - port.side);
      given = dual.received(index);
      if (!states[other].empty() && !effort.is_out_of_time()) {
        offers.assign(dual.regrets(other).size(), -std::numeric_limits<double>::infinity());
        offers[states[other][0]] = 0;
        dual.priced().send(folded.edges[port.edge].kind, port.side, offers, given);
      }
      for (size_t state = 0; state < scores.size(); ++state) scores[state] += port.repeats * given[state];
    }
    add_least(scores, 1, states[node]);
    add_least(dual.regrets(node), kByRegret, states[node]);
  }
  return states;
}

}  // namespace dtplan::lazy
