#include "planner/explain/window.h"

#include <algorithm>
#include <set>

namespace dtplan {

using solver::Table;
using solver::Term;

SolvedProblem::SolvedProblem(solver::Problem problem, solver::Choice choice)
    : problem_(std::move(problem)),
      choice_(std::move(choice)),
      incidence_(problem_),
      profile_(problem_.profile(choice_)) {}

double SolvedProblem::peak() const { return std::ranges::max(profile_); }

solver::Problem SolvedProblem::window(const std::vector<int>& nodes) const {
  solver::Problem part;
  HashMap<int, int> places;
  std::set<int> costs;
  std::set<int> usages;
  for (const int node : nodes) {
    places[node] = part.add_node(problem_.state_counts[node]);
    costs.insert(incidence_.costs(node).begin(), incidence_.costs(node).end());
    usages.insert(incidence_.usages(node).begin(), incidence_.usages(node).end());
  }
  HashMap<int, int> whole_tables;
  const auto inside = [&](const Term& term) -> Term {
    const bool has_row = places.contains(term.row_node);
    if (term.is_unary() || (has_row && places.contains(term.column_node))) {
      return {
          has_row ? places.at(term.row_node) : Term::kUnary, places.at(term.column_node),
          memoized(whole_tables, term.table, [&] { return part.add_table(problem_.tables[term.table]); })};
    }
    const int node = has_row ? term.row_node : term.column_node;
    const solver::Side side(problem_, term, node);
    const auto cell = [&](int, int state) { return side(state, choice_[side.other()]); };
    return {Term::kUnary, places.at(node),
            part.add_table(Table::filled(1, problem_.state_counts[node], cell))};
  };
  for (const int cost : costs) part.costs.push_back(inside(problem_.costs[cost]));

  // Between two time steps at which one of the window's buffers comes or goes, only the fullest matters.
  std::set<int> cuts = {0, problem_.time_steps};
  for (const int usage : usages) cuts.insert({problem_.usages[usage].begin, problem_.usages[usage].end});
  const std::vector<int> starts(cuts.begin(), cuts.end());
  const auto time_step = [&](int original) {
    return static_cast<int>(std::ranges::lower_bound(starts, original) - starts.begin());
  };
  part.time_steps = count(starts) - 1;
  std::vector<double> others;
  others.reserve(part.time_steps);
  for (int own = 0; own < part.time_steps; ++own)
    others.push_back(*std::max_element(profile_.begin() + starts[own], profile_.begin() + starts[own + 1]));
  for (const int id : usages) {
    const solver::Usage& usage = problem_.usages[id];
    part.usages.push_back({inside(usage.bytes), time_step(usage.begin), time_step(usage.end)});
    for (int own = time_step(usage.begin); own < time_step(usage.end); ++own)
      others[own] -= problem_.value(usage.bytes, choice_);
  }
  const int rest = part.add_node(1);
  for (int own = 0; own < part.time_steps; ++own) {
    const int table = part.add_table(Table::filled(1, 1, [&](int, int) { return others[own]; }));
    part.usages.push_back({{Term::kUnary, rest, table}, own, own + 1});
  }
  return part;
}

}  // namespace dtplan
