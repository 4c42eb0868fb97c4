#include "planner/solver/core/problem.h"

#include <array>
#include <numeric>

namespace dtplan::solver {

std::vector<std::vector<int>> Problem::all_states() const {
  std::vector<std::vector<int>> lists;
  lists.reserve(state_counts.size());
  for (const int states : state_counts) lists.push_back(indices(states));
  return lists;
}

int Problem::add_node(int states) { return push_indexed(state_counts, states); }

int Problem::add_table(Table table) {
  const uint64_t hash = table.hash();
  for (auto [same, end] = table_ids_.equal_range(hash); same != end; ++same) {
    if (tables[same->second] == table) return same->second;
  }
  table_ids_.emplace(hash, count(tables));
  return push_indexed(tables, std::move(table));
}

double Problem::cost(const Choice& choice) const {
  double total = constant;
  for (const Term& term : costs) total += value(term, choice);
  return total;
}

std::vector<double> Problem::profile(const Choice& choice) const {
  std::vector<double> in_use(time_steps + 1);
  for (const Usage& usage : usages) {
    const double bytes = value(usage.bytes, choice);
    in_use[usage.begin] += bytes;
    in_use[usage.end] -= bytes;
  }
  in_use.pop_back();
  std::partial_sum(in_use.begin(), in_use.end(), in_use.begin());
  for (size_t time_step = 0; time_step < reserved.size(); ++time_step)
    in_use[time_step] += reserved[time_step];
  return in_use;
}

Problem Problem::restricted(const std::vector<std::vector<int>>& allowed) const {
  Problem smaller;
  smaller.time_steps = time_steps;
  smaller.constant = constant;
  smaller.reserved = reserved;
  smaller.prohibitive = prohibitive;
  std::vector<std::vector<int>> lists = {{0}};  // List 0 is the only row of a unary table.
  HashMap<std::vector<int>, int> list_ids;
  std::vector<int> list_of_node;
  for (int node = 0; node < node_count(); ++node) {
    const std::vector<int> states = allowed[node].empty() ? indices(state_counts[node]) : allowed[node];
    smaller.add_node(count(states));
    list_of_node.push_back(memoized(list_ids, states, [&] { return push_indexed(lists, states); }));
  }

  HashMap<std::array<int, 3>, int> cut_tables;
  const auto cut = [&](Term term) {
    const int rows = term.is_unary() ? 0 : list_of_node[term.row_node];
    const int columns = list_of_node[term.column_node];
    const Table& whole = tables[term.table];
    term.table = memoized(cut_tables, {term.table, rows, columns}, [&] {
      return smaller.add_table(Table::filled(count(lists[rows]), count(lists[columns]), [&](int i, int j) {
        return whole(lists[rows][i], lists[columns][j]);
      }));
    });
    return term;
  };
  for (const Term& term : costs) smaller.costs.push_back(cut(term));
  for (const Usage& usage : usages) smaller.usages.push_back({cut(usage.bytes), usage.begin, usage.end});
  return smaller;
}

}  // namespace dtplan::solver
