#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>
#include <set>

#include "planner/io/problems/problem_export.h"
#include "planner/solver/iopddl/integer_problem.h"

namespace dtplan::io {
namespace {

using solver::Table;
using solver::Term;
using Numbers = std::vector<int64_t>;

template <class Cell>
std::string list_of(int rows, int columns, const Cell& cell) {
  std::string text = "[";
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j)
      text.append(fmt::format_int(static_cast<int64_t>(cell(i, j))).c_str()) += ',';
  }
  text.back() = ']';
  return text;
}

/// A node that stands for a usage. Each of its states has a number of bytes, and allows a set of the usage
/// table's rows with a set of its columns in which no cell is larger. Each cell is allowed by a state of just
/// its size.
struct Proxy {
  Numbers bytes;
  std::string from_rows, from_columns;  ///< The edges' costs.

  explicit Proxy(const Table& table) {
    using Members = std::vector<bool>;
    std::map<std::pair<double, Members>, Members> columns_by_state;
    for (int j = 0; j < table.columns(); ++j) {
      std::set<double> values;
      for (int i = 0; i < table.rows(); ++i) values.insert(table(i, j));
      for (const double value : values) {
        Members rows(table.rows());
        for (int i = 0; i < table.rows(); ++i) rows[i] = table(i, j) <= value;
        columns_by_state.try_emplace({value, std::move(rows)}, table.columns()).first->second[j] = true;
      }
    }
    std::vector<const Members*> rows;
    std::vector<const Members*> columns;
    for (const auto& [key, members] : columns_by_state) {
      bytes.push_back(static_cast<int64_t>(key.first));
      rows.push_back(&key.second);
      columns.push_back(&members);
    }
    const auto tie = [](const std::vector<const Members*>& allowed) {
      return list_of(count(*allowed[0]), count(allowed), [&](int member, int state) {
        return (*allowed[state])[member] ? 0 : solver::IntegerProblem::kForbidden;
      });
    };
    from_rows = tie(rows);
    from_columns = tie(columns);
  }
};

class IopddlWriter {
 public:
  explicit IopddlWriter(const solver::Problem& problem) : problem_(problem) {
    for (const int states : problem.state_counts) nodes_.push_back({Numbers(states), Numbers(states)});
  }

  std::string text(double limit) {
    for (const Term& term : problem_.costs) add_cost(term);
    if (problem_.constant != 0) nodes_.push_back({{static_cast<int64_t>(problem_.constant)}, {0}});
    if (std::isfinite(limit)) {
      for (const solver::Usage& usage : problem_.usages) add_usage(usage);
      for (int time_step = 0; time_step < count(problem_.reserved); ++time_step)
        nodes_.push_back(
            {{0}, {static_cast<int64_t>(problem_.reserved[time_step])}, time_step, time_step + 1});
    }
    std::string out = R"({"problem":{"name":"dtplan")";
    size_t size = 1024 + 256 * nodes_.size();
    for (const Edge& edge : edges_) size += edge.costs.size() + 32;
    out.reserve(size + size / 16);  // It may be a GB, which doubling would hold three times over.
    const auto lists = [&](std::string_view lead, const auto& items, const auto& text_of) {
      out += lead;
      for (const auto& item : items) (out += &item == items.data() ? "\n" : ",\n") += text_of(item);
      out += ']';
    };
    const auto numbers = [](const Numbers& list) { return fmt::format("[{}]", fmt::join(list, ",")); };
    lists(R"(,"nodes":{"intervals":[)", nodes_, [&](const Node& node) {
      return numbers({node.begin, node.end});
    });
    lists(R"(,"costs":[)", nodes_, [&](const Node& node) { return numbers(node.costs); });
    lists(R"(,"usages":[)", nodes_, [&](const Node& node) { return numbers(node.usages); });
    lists(R"(},"edges":{"nodes":[)", edges_, [&](const Edge& edge) { return numbers({edge.u, edge.v}); });
    lists(R"(,"costs":[)", edges_, [](const Edge& edge) { return edge.costs; });
    out += std::isfinite(limit) ? fmt::format("}},\"usage_limit\":{:.0f}}}}}\n", std::floor(limit)) : "}}}\n";
    return out;
  }

 private:
  struct Node {
    Numbers costs, usages;
    int begin = 0, end = 0;
  };
  struct Edge {
    int u, v;
    std::string_view costs;
  };

  static bool has_one_node(const Term& term) { return term.is_unary() || term.row_node == term.column_node; }
  void add_to(Numbers& sums, const Term& term) const {
    for (int state = 0; state < count(sums); ++state)
      sums[state] += static_cast<int64_t>(problem_.tables[term.table](term.is_unary() ? 0 : state, state));
  }

  void add_cost(const Term& term) {
    if (has_one_node(term)) return add_to(nodes_[term.column_node].costs, term);
    const Table& table = problem_.tables[term.table];
    edges_.push_back({term.row_node, term.column_node, memoized(texts_, term.table, [&] {
                        return list_of(table.rows(), table.columns(), table);
                      })});
  }

  void add_usage(const solver::Usage& usage) {
    const Term& term = usage.bytes;
    if (usage.begin >= usage.end) return;
    Node& own = nodes_[term.column_node];
    if (has_one_node(term) && (own.begin == own.end || (own.begin == usage.begin && own.end == usage.end))) {
      own.begin = usage.begin;
      own.end = usage.end;
      return add_to(own.usages, term);
    }
    const Proxy& proxy = memoized(proxies_, term.table, [&] { return Proxy(problem_.tables[term.table]); });
    if (!term.is_unary()) edges_.push_back({term.row_node, count(nodes_), proxy.from_rows});
    edges_.push_back({term.column_node, count(nodes_), proxy.from_columns});
    nodes_.push_back({Numbers(proxy.bytes.size()), proxy.bytes, usage.begin, usage.end});
  }

  const solver::Problem& problem_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  HashMap<int, std::string> texts_;
  HashMap<int, Proxy> proxies_;
};

}  // namespace

std::string iopddl_text(const solver::Problem& problem, double limit) {
  return IopddlWriter(problem).text(limit);
}

}  // namespace dtplan::io
