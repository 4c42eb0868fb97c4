#include "planner/solver/branch_and_bound/substitution.h"

namespace dtplan::solver {

Substitution Substitution::keeping(const std::vector<std::vector<int>>& states) {
  Substitution result(count(states));
  for (int node = 0; node < count(states); ++node)
    result.set(node, states[node].size() == 1 ? kFixed : result.add_node(count(states[node])), states[node]);
  return result;
}

int Substitution::add_node(int states) { return push_indexed(state_counts_, states); }

int Substitution::list_id(const std::vector<int>& states) {
  return memoized(list_ids_, states, [&] { return push_indexed(lists_, states); });
}

Substitution Substitution::then(const Substitution& next) const {
  Substitution both(count(sources_));
  both.state_counts_ = next.state_counts_;
  std::vector<int> states;
  for (int node = 0; node < count(sources_); ++node) {
    const auto [middle, list] = sources_[node];
    states = middle == kFixed ? std::vector{0} : next.list(next.list_of(middle));
    for (int& state : states) state = lists_[list][state];
    both.set(node, middle == kFixed ? kFixed : next.source(middle), states);
  }
  return both;
}

Choice Substitution::expand(const Choice& smaller) const {
  Choice choice;
  choice.reserve(sources_.size());
  for (const Source& source : sources_)
    choice.push_back(lists_[source.list][source.node == kFixed ? 0 : smaller[source.node]]);
  return choice;
}

}  // namespace dtplan::solver
