#include "planner/problem/like_layers.h"

#include <algorithm>
#include <numeric>

namespace dtplan {
namespace {

/// The nodes of the parameters, or of all inputs in a graph that marks none.
std::vector<int> weights_by_first_use(const Formulation& formulation) {
  const SearchSpace& space = formulation.space();
  const std::vector<GraphInput>& inputs = space.graph().inputs;
  const bool has_parameters = std::ranges::count(inputs, InputKind::parameter, &GraphInput::kind) > 0;
  std::vector<std::array<int, 3>> uses;
  for (int input = 0; input < count(inputs); ++input) {
    const std::vector<OpOrder::Use>& own = space.op_order().uses(inputs[input].tensor);
    if (!own.empty() && (!has_parameters || inputs[input].kind == InputKind::parameter))
      uses.push_back({own.front().job, own.front().slot, formulation.input_port(input).node});
  }
  std::ranges::sort(uses);
  std::vector<int> nodes;
  nodes.reserve(uses.size());
  for (const auto& use : uses) nodes.push_back(use.back());
  return nodes;
}

/// Items [begin, begin + length) are each like the one `period` later.
struct Repeat {
  int begin = 0, length = 0, period = 0;
};

/// The one that covers the most of `kinds`, with the shortest period that does.
Repeat longest_repeat(std::span<const int> kinds) {
  constexpr int kLongestPeriod = 2048;  // A layer of 512 experts with weights of their own has about 1540.
  Repeat best;
  for (int period = 1; period <= std::min(count(kinds) / 2, kLongestPeriod); ++period) {
    for (int end = 0, length = 0; end + period < count(kinds); ++end) {
      length = kinds[end] == kinds[end + period] ? length + 1 : 0;
      if (length >= period && length + period > best.length + best.period)
        best = {end + 1 - length, length, period};
    }
  }
  return best;
}

class Pairing {
 public:
  Pairing(const Formulation& formulation, const Shortlists& allowed)
      : nodes_(formulation.nodes()),
        allowed_(allowed),
        links_(nodes_.size()),
        next_(nodes_.size(), kNone),
        previous_(nodes_.size(), kNone) {
    for (const Formulation::Transfer& transfer : formulation.transfers()) {
      const auto [source, target] = std::pair(transfer.source, transfer.target);
      links_[source.node].push_back({target.node, {0, source.list, target.list, nodes_[target.node].kind}});
      links_[target.node].push_back({source.node, {1, source.list, target.list, nodes_[source.node].kind}});
    }
  }

  void pair_repeats(std::span<const int> weights) {
    std::vector<int> kinds;
    for (const int node : weights) kinds.push_back(nodes_[node].kind);
    for (std::vector<std::pair<int, int>> open = {{0, count(kinds)}}; !open.empty();) {
      const auto [begin, end] = open.back();
      open.pop_back();
      const Repeat repeat = longest_repeat(std::span(kinds).subspan(begin, end - begin));
      if (repeat.length == 0) continue;
      const int first = begin + repeat.begin;
      for (int index = first; index < first + repeat.length; ++index)
        pair(weights[index], weights[index + repeat.period]);
      open.insert(open.end(), {{begin, first}, {first + repeat.length + repeat.period, end}});
    }
  }

  void grow() {
    std::vector<bool> is_taken;
    for (size_t done = 0; done < paired_.size(); ++done) {  // NOLINT(modernize-loop-convert): it grows.
      const std::vector<Link>& theirs = links_[next_[paired_[done]]];
      is_taken.assign(theirs.size(), false);
      size_t first_free = 0;
      for (const Link& link : links_[paired_[done]]) {
        while (first_free < theirs.size() && is_taken[first_free]) ++first_free;
        size_t same = first_free;
        while (same < theirs.size() && (is_taken[same] || theirs[same].form != link.form)) ++same;
        if (same == theirs.size()) continue;
        is_taken[same] = true;
        pair(link.other, theirs[same].other);
      }
    }
  }

  std::vector<int> leaders(int runs) const {
    std::vector<int> leaders = solver::indices(nodes_.size());
    std::vector<int> chain;
    for (int head = 0; head < count(leaders); ++head) {
      if (previous_[head] != kNone) continue;
      chain.clear();
      for (int node = head; node != kNone; node = next_[node]) chain.push_back(node);
      for (int run = 0; run < runs; ++run) {
        const std::span members(chain.begin() + run * count(chain) / runs,
                                chain.begin() + (run + 1) * count(chain) / runs);
        const auto first = std::ranges::min_element(members);
        for (const int node : members) leaders[node] = *first;
      }
    }
    return leaders;
  }

 private:
  struct Link {
    int other;
    std::array<int, 4> form;  ///< Equal for links that can correspond.
  };

  void pair(int node, int next) {
    if (node == next || next_[node] != kNone || previous_[next] != kNone) return;
    if (!allowed_.empty() && allowed_[node] != allowed_[next]) return;
    next_[node] = next;
    previous_[next] = node;
    paired_.push_back(node);
  }

  const std::vector<Formulation::ChoiceNode>& nodes_;
  const Shortlists& allowed_;
  std::vector<std::vector<Link>> links_;
  std::vector<int> next_, previous_;  ///< A node's counterparts in the layers on either side.
  std::vector<int> paired_;
};

}  // namespace

std::vector<int> like_layers(const Formulation& formulation, const Shortlists& allowed, int runs) {
  Pairing pairing(formulation, allowed);
  pairing.pair_repeats(weights_by_first_use(formulation));
  pairing.grow();
  return pairing.leaders(runs);
}

}  // namespace dtplan
