#include "planner/solver/proxies.h"

#include <array>

#include "planner/solver/core/incidence.h"

namespace dtplan::solver {
namespace {

struct Contents {
  bool has_cost = false, has_prohibition = false;
};

std::vector<Contents> contents_of_tables(const Problem& problem) {
  std::vector<Contents> all;
  for (const Table& table : problem.tables) {
    Contents& contents = all.emplace_back();
    std::for_each(table.row(0), table.row(table.rows()), [&](double cell) {
      contents.has_cost |= cell > 0 && cell < problem.prohibitive;
      contents.has_prohibition |= cell >= problem.prohibitive;
    });
  }
  return all;
}

}  // namespace

std::optional<WithoutProxies> WithoutProxies::of(const Problem& whole) {
  const std::vector<Contents> contents = contents_of_tables(whole);
  if (std::ranges::none_of(contents, &Contents::has_prohibition)) return std::nullopt;
  const Incidence incidence(whole);
  WithoutProxies result(whole);
  for (int node = 0; node < whole.node_count(); ++node) {
    std::vector<Term> ties;
    bool is_proxy =
        incidence.usages(node).size() == 1 && whole.usages[incidence.usages(node)[0]].bytes.is_unary();
    for (const int index : incidence.costs(node)) {
      const Term& term = whole.costs[index];
      const auto [has_cost, has_prohibition] = contents[term.table];
      const bool is_tie = !term.is_unary() && term.row_node < node && result.new_node_[term.row_node] >= 0;
      is_proxy = is_proxy && !has_cost && (is_tie || (term.is_unary() && !has_prohibition));
      if (is_proxy && is_tie) ties.push_back(term);
    }
    is_proxy = is_proxy && (ties.size() == 1 || ties.size() == 2);
    if (is_proxy) result.proxies_.push_back({node, whole.usages[incidence.usages(node)[0]], std::move(ties)});
    result.new_node_.push_back(is_proxy ? -1 : result.problem_.add_node(whole.state_counts[node]));
  }
  const bool prohibits = std::ranges::any_of(whole.costs, [&](const Term& term) {
    return result.new_node_[term.column_node] >= 0 && contents[term.table].has_prohibition;
  });
  if (result.proxies_.empty() || prohibits || !result.build()) return std::nullopt;
  return result;
}

int WithoutProxies::lightest_state(const Proxy& proxy, int first, int last) const {
  const Table& bytes = whole_->tables[proxy.usage.bytes.table];
  const double* from_first = whole_->tables[proxy.ties.front().table].row(first);
  const double* from_last = whole_->tables[proxy.ties.back().table].row(last);
  int best = -1;
  for (int state = 0; state < bytes.columns(); ++state) {
    if (from_first[state] + from_last[state] == 0 && (best < 0 || bytes(0, state) < bytes(0, best)))
      best = state;
  }
  return best;
}

int WithoutProxies::usage_table(const Proxy& proxy) {
  const bool is_pair = proxy.ties.size() == 2;
  bool is_whole = true;
  Table table = Table::filled(is_pair ? whole_->state_counts[proxy.ties.front().row_node] : 1,
                              whole_->state_counts[proxy.ties.back().row_node], [&](int i, int j) {
                                const int state = lightest_state(proxy, is_pair ? i : j, j);
                                is_whole &= state >= 0;
                                return whole_->tables[proxy.usage.bytes.table](0, std::max(state, 0));
                              });
  return is_whole ? problem_.add_table(std::move(table)) : -1;
}

bool WithoutProxies::build() {
  problem_.time_steps = whole_->time_steps;
  problem_.constant = whole_->constant;
  problem_.reserved = whole_->reserved;
  HashMap<int, int> copies;
  const auto copy = [&](const Term& term) {
    return Term{term.is_unary() ? Term::kUnary : new_node_[term.row_node], new_node_[term.column_node],
                memoized(copies, term.table, [&] { return problem_.add_table(whole_->tables[term.table]); })};
  };
  for (const Term& term : whole_->costs) {
    if (new_node_[term.column_node] >= 0) problem_.costs.push_back(copy(term));
  }
  for (const Usage& usage : whole_->usages) {
    if (new_node_[usage.bytes.column_node] >= 0)
      problem_.usages.push_back({copy(usage.bytes), usage.begin, usage.end});
  }
  HashMap<std::array<int, 3>, int> tables;
  for (const Proxy& proxy : proxies_) {
    const bool is_pair = proxy.ties.size() == 2;
    const int table = memoized(
        tables, {proxy.usage.bytes.table, is_pair ? proxy.ties.front().table : -1, proxy.ties.back().table},
        [&] { return usage_table(proxy); });
    if (table < 0) return false;
    const Term bytes{is_pair ? new_node_[proxy.ties.front().row_node] : Term::kUnary,
                     new_node_[proxy.ties.back().row_node], table};
    problem_.usages.push_back({bytes, proxy.usage.begin, proxy.usage.end});
  }
  return true;
}

Choice WithoutProxies::expand(const Choice& choice) const {
  Choice whole;
  for (const int node : new_node_) whole.push_back(node < 0 ? 0 : choice[node]);
  for (const Proxy& proxy : proxies_)
    whole[proxy.node] =
        lightest_state(proxy, whole[proxy.ties.front().row_node], whole[proxy.ties.back().row_node]);
  return whole;
}

}  // namespace dtplan::solver
