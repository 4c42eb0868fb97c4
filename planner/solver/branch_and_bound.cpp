#include "planner/solver/branch_and_bound.h"

#include <limits>
#include <numeric>

namespace dtplan::solver {
namespace {

constexpr int kMostNodes = 48;
constexpr int64_t kWorkBudget = 20'000'000;
constexpr int kOpen = -1;

/// The least that `term` can be, given the nodes that `choice` has settled.
double least_value(const Problem& problem, const Term& term, const Choice& choice, int64_t& work) {
  const Table& table = problem.tables[term.table];
  const int row = term.is_unary() ? 0 : choice[term.row_node];
  const int column = choice[term.column_node];
  double least = std::numeric_limits<double>::infinity();
  for (int i = std::max(row, 0); i < (row == kOpen ? table.rows() : row + 1); ++i) {
    least = std::min(least, table(i, column == kOpen ? argmin(table.row(i), table.columns()) : column));
    work += column == kOpen ? table.columns() : 1;
  }
  return least;
}

/// Settles the nodes in index order.
class Search {
 public:
  Search(const Problem& problem, double limit, double cutoff)
      : problem_(problem),
        limit_(limit),
        cutoff_(cutoff),
        choice_(problem.node_count(), kOpen),
        onward_(choice_.size()),
        usages_of_(choice_.size()) {}

  ExhaustiveResult run() {
    Level root;
    for (const int states : problem_.state_counts) root.scores.emplace_back(states);
    for (const Term& term : problem_.costs) {
      const int first = term.is_unary() ? term.column_node : std::min(term.row_node, term.column_node);
      for (int state = 0; state < problem_.state_counts[first]; ++state) {
        choice_[first] = state;
        root.scores[first][state] += least_value(problem_, term, choice_, work_);
      }
      choice_[first] = kOpen;
      if (!term.is_unary() && term.row_node != term.column_node) onward_[first].push_back(&term);
    }
    root.profile.resize(problem_.moments);
    root.bytes.resize(problem_.usages.size());
    for (int index = 0; index < count(problem_.usages); ++index) {
      const Term& term = problem_.usages[index].bytes;
      usages_of_[term.column_node].push_back(index);
      if (!term.is_unary()) usages_of_[term.row_node].push_back(index);
      tighten_usage(root, index);
    }
    levels_.assign(choice_.size() + 1, root);
    descend(0);
    return {best_, work_ <= kWorkBudget};
  }

 private:
  /// What is known once the nodes before some depth are settled.
  struct Level {
    double cost = 0;
    /// By open node and state: its costs with the settled nodes, and the least with each later one.
    std::vector<std::vector<double>> scores;
    std::vector<double> bytes, profile;  ///< The least that they can be.
  };

  void tighten_usage(Level& level, int index) {
    const Usage& usage = problem_.usages[index];
    const double least = least_value(problem_, usage.bytes, choice_, work_);
    for (int moment = usage.begin; moment < usage.end; ++moment)
      level.profile[moment] += least - level.bytes[index];
    level.bytes[index] = least;
  }

  void settle(int node, int state) {
    Level& next = levels_[node + 1] = levels_[node];
    choice_[node] = state;
    next.cost += next.scores[node][state];
    for (const Term* term : onward_[node]) {
      const int later = std::max(term->row_node, term->column_node);
      next.cost -= least_value(problem_, *term, choice_, work_);
      for (choice_[later] = 0; choice_[later] < problem_.state_counts[later]; ++choice_[later]) {
        next.scores[later][choice_[later]] += problem_.value(*term, choice_);
      }
      choice_[later] = kOpen;
    }
    for (const int index : usages_of_[node]) tighten_usage(next, index);
    for (const std::vector<double>& scores : next.scores) work_ += count(scores);
  }

  void descend(int node) {
    const Level& level = levels_[node];
    if (*std::ranges::max_element(level.profile) > limit_) return;
    if (node == problem_.node_count()) {
      if (level.cost < cutoff_) best_ = choice_;
      cutoff_ = std::min(cutoff_, level.cost);
      return;
    }
    double others = level.cost;
    for (int later = node + 1; later < problem_.node_count(); ++later)
      others += *std::ranges::min_element(level.scores[later]);
    const std::vector<double>& scores = level.scores[node];
    std::vector<int> states(scores.size());
    std::iota(states.begin(), states.end(), 0);
    std::ranges::stable_sort(states, {}, [&](int state) { return scores[state]; });
    for (const int state : states) {
      if (others + scores[state] >= cutoff_ || work_ > kWorkBudget) break;
      settle(node, state);
      descend(node + 1);
    }
    choice_[node] = kOpen;
  }

  const Problem& problem_;
  double limit_, cutoff_;
  Choice choice_;
  std::vector<std::vector<const Term*>> onward_;  ///< By node: its edges to later nodes.
  std::vector<std::vector<int>> usages_of_;
  std::vector<Level> levels_;
  std::optional<Choice> best_;
  int64_t work_ = 0;
};

}  // namespace

ExhaustiveResult branch_and_bound(const Problem& problem, double limit, double cutoff) {
  if (problem.node_count() > kMostNodes) return {};
  return Search(problem, limit, cutoff).run();
}

}  // namespace dtplan::solver
