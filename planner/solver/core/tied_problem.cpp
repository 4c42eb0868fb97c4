#include "planner/solver/core/tied_problem.h"

namespace dtplan::solver {

TiedProblem::TiedProblem(const Problem& whole, const std::vector<int>& leaders) : whole_(whole) {
  for (int node = 0; node < whole.node_count(); ++node)
    node_of_.push_back(leaders[node] == node ? tied_.add_node(whole.state_counts[node])
                                             : node_of_[leaders[node]]);
  tied_.constant = whole.constant;
}

void TiedProblem::add_costs(std::span<const Term> of_whole) {
  for (const Term& term : merged(of_whole)) tied_.costs.push_back(term);
}

Choice TiedProblem::expand(const Choice& tied) const {
  Choice choice;
  for (const int node : node_of_) choice.push_back(tied[node]);
  return choice;
}

bool TiedProblem::watch(int time_step) {
  if (std::ranges::count(watched_, time_step) > 0) return false;
  watched_.push_back(time_step);
  tied_.time_steps = count(watched_);
  std::vector<Term> in_use;
  for (const Usage& usage : whole_.usages) {
    if (usage.begin <= time_step && time_step < usage.end) in_use.push_back(usage.bytes);
  }
  for (const Term& term : merged(in_use))
    tied_.usages.push_back({term, tied_.time_steps - 1, tied_.time_steps});
  return true;
}

std::vector<Term> TiedProblem::merged(std::span<const Term> terms) {
  std::vector<Term> distinct;
  std::vector<int> copies;
  HashMap<std::array<int, 3>, int> places;
  for (const Term& term : terms) {
    const int row = term.is_unary() ? Term::kUnary : node_of_[term.row_node];
    const int place = memoized(places, {row, node_of_[term.column_node], term.table}, [&] {
      distinct.push_back({row, node_of_[term.column_node], term.table});
      copies.push_back(0);
      return count(distinct) - 1;
    });
    ++copies[place];
  }
  for (int place = 0; place < count(distinct); ++place) {
    Term& term = distinct[place];
    const bool is_diagonal = term.row_node == term.column_node;
    const Table& table = whole_.tables[term.table];
    const double times = copies[place];
    term.table = memoized(table_ids_, {term.table, copies[place], is_diagonal ? 1 : 0}, [&] {
      return tied_.add_table(
          Table::filled(is_diagonal ? 1 : table.rows(), table.columns(),
                        [&](int i, int j) { return times * table(is_diagonal ? j : i, j); }));
    });
    if (is_diagonal) term.row_node = Term::kUnary;
  }
  return distinct;
}

}  // namespace dtplan::solver
