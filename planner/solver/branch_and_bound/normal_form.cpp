#include "planner/solver/branch_and_bound/normal_form.h"

#include <array>
#include <numeric>
#include <span>

namespace dtplan::solver {
namespace {

constexpr int kFixed = Substitution::kFixed;

/// A term in the new nodes. A fixed side has kFixed, and `u <= v`.
struct View {
  int u, v;
  int table, u_list, v_list;
  bool is_transposed;

  bool is_constant() const { return v == kFixed; }
  bool is_unary() const { return u == kFixed || u == v; }
};

class Normalizer {
 public:
  Normalizer(const Problem& problem, const Substitution& substitution)
      : old_(problem), substitution_(substitution) {
    new_.state_counts = substitution.state_counts();
    new_.constant = problem.constant;
    new_.prohibitive = problem.prohibitive;
    unary_start_.push_back(0);
    for (const int states : new_.state_counts) unary_start_.push_back(unary_start_.back() + states);
    unary_.resize(unary_start_.back());
  }

  Problem run(double limit) {
    add_costs();
    add_usages(limit);
    return std::move(new_);
  }

 private:
  struct Edge {
    int table;  ///< Negative if nothing is left of it.
    std::vector<double> to_u, to_v;
  };

  View view_of(const Term& term) const {
    View view{term.is_unary() ? kFixed : substitution_.source(term.row_node),
              substitution_.source(term.column_node),
              term.table,
              term.is_unary() ? 0 : substitution_.list_of(term.row_node),
              substitution_.list_of(term.column_node),
              false};
    if (view.u > view.v) view = {view.v, view.u, view.table, view.v_list, view.u_list, true};
    return view;
  }

  /// For a constant or unary view.
  void add_row(const View& view, double sign, double* row) const {
    const Table& table = old_.tables[view.table];
    const std::vector<int>& us = substitution_.list(view.u_list);
    const std::vector<int>& vs = substitution_.list(view.v_list);
    for (size_t state = 0; state < vs.size(); ++state) {
      const int u = us[view.u == kFixed ? 0 : state];
      row[state] += sign * (view.is_transposed ? table(vs[state], u) : table(u, vs[state]));
    }
  }

  void add_table(const View& view, Table& sum) const {
    const Table& table = old_.tables[view.table];
    const std::vector<int>& us = substitution_.list(view.u_list);
    const std::vector<int>& vs = substitution_.list(view.v_list);
    const size_t step = view.is_transposed ? table.stride() : 1;
    for (int i = 0; i < count(us); ++i) {
      const double* source = view.is_transposed ? table.row(0) + us[i] : table.row(us[i]);
      double* out = sum.row(i);
      for (size_t j = 0; j < vs.size(); ++j) out[j] += source[vs[j] * step];
    }
  }

  /// What is prohibited stays so, whatever is taken from it.
  double less(double cost, double taken) const {
    return cost >= new_.prohibitive && taken < new_.prohibitive ? new_.prohibitive
                                                                : std::min(cost - taken, new_.prohibitive);
  }

  Edge make_edge(std::span<const View> views) {
    Table sum(new_.state_counts[views[0].u], new_.state_counts[views[0].v]);
    for (const View& view : views) add_table(view, sum);
    const int columns = sum.columns();
    Edge edge{-1, {}, std::vector<double>(columns, std::numeric_limits<double>::infinity())};
    for (int i = 0; i < sum.rows(); ++i) {
      double* row = sum.row(i);
      const double least = edge.to_u.emplace_back(row[argmin(row, columns)]);
      for (int j = 0; j < columns; ++j) edge.to_v[j] = std::min(edge.to_v[j], row[j] = less(row[j], least));
    }
    for (int i = 0; i < sum.rows(); ++i) {
      for (int j = 0; j < columns; ++j) sum.row(i)[j] = less(sum(i, j), edge.to_v[j]);
    }
    if (!sum.is_zero()) edge.table = new_.add_table(std::move(sum));
    return edge;
  }

  void add_costs() {
    std::vector<View> pairs;
    for (const Term& term : old_.costs) {
      const View view = view_of(term);
      if (view.is_unary()) {
        add_row(view, 1, view.is_constant() ? &new_.constant : &unary_[unary_start_[view.v]]);
      } else {
        pairs.push_back(view);
      }
    }
    std::ranges::stable_sort(pairs, {}, [](const View& view) { return std::pair(view.u, view.v); });
    new_.costs.resize(new_.state_counts.size());
    HashMap<std::vector<int>, Edge> edges;
    std::vector<int> key;
    for (auto first = pairs.begin(), last = first; first != pairs.end(); first = last) {
      key.clear();
      for (; last != pairs.end() && last->u == first->u && last->v == first->v; ++last)
        key.insert(key.end(), {last->table, last->u_list, last->v_list, last->is_transposed ? 1 : 0});
      const Edge& edge = memoized(edges, key, [&] { return make_edge({first, last}); });
      for (size_t i = 0; i < edge.to_u.size(); ++i) unary_[unary_start_[first->u] + i] += edge.to_u[i];
      for (size_t j = 0; j < edge.to_v.size(); ++j) unary_[unary_start_[first->v] + j] += edge.to_v[j];
      if (edge.table >= 0) new_.costs.push_back({first->u, first->v, edge.table});
    }
    for (int node = 0; node < new_.node_count(); ++node) {
      const double* row = &unary_[unary_start_[node]];
      const int states = new_.state_counts[node];
      const double least = row[argmin(row, states)];
      new_.constant += least;
      new_.costs[node] = {
          Term::kUnary, node,
          new_.add_table(Table::filled(1, states, [&](int, int j) { return less(row[j], least); }))};
    }
  }

  /// Keeps the part of `bytes` that depends on the choice.
  void add_usage(int row_node, int column_node, Table bytes, int begin, int end) {
    double least = bytes(0, 0);
    double most = 0;
    for (int i = 0; i < bytes.rows(); ++i) {
      const auto [low, high] = std::minmax_element(bytes.row(i), bytes.row(i) + bytes.columns());
      least = std::min(least, *low);
      most = std::max(most, *high);
    }
    reserve(begin, end, least, most);
    if (least == most) return;
    for (int i = 0; i < bytes.rows(); ++i) {
      for (int j = 0; j < bytes.columns(); ++j) bytes.row(i)[j] -= least;
    }
    const int table = new_.add_table(std::move(bytes));
    Usage* last = new_.usages.empty() ? nullptr : &new_.usages.back();
    if (last != nullptr && last->end == begin && last->bytes.row_node == row_node &&
        last->bytes.column_node == column_node && last->bytes.table == table) {
      last->end = end;
    } else {
      new_.usages.push_back({{row_node, column_node, table}, begin, end});
    }
  }

  void reserve(int begin, int end, double least, double most) {
    least_[begin] += least;
    least_[end] -= least;
    most_[begin] += most;
    most_[end] -= most;
  }

  void add_usages(double limit) {
    struct Change {
      int node, time_step, view;
      double sign;
    };
    std::vector<View> views;
    std::vector<Change> changes;
    least_.assign(old_.time_steps + 1, 0);
    most_ = least_;
    for (const Usage& usage : old_.usages) {
      const View view = view_of(usage.bytes);
      if (usage.begin >= usage.end || limit == std::numeric_limits<double>::infinity()) continue;
      if (view.is_constant()) {
        double bytes = 0;
        add_row(view, 1, &bytes);
        reserve(usage.begin, usage.end, bytes, bytes);
      } else if (view.is_unary()) {
        changes.push_back({view.v, usage.begin, count(views), 1});
        changes.push_back({view.v, usage.end, count(views), -1});
        views.push_back(view);
      } else {
        Table bytes(new_.state_counts[view.u], new_.state_counts[view.v]);
        add_table(view, bytes);
        add_usage(view.u, view.v, std::move(bytes), usage.begin, usage.end);
      }
    }
    std::ranges::sort(changes, {},
                      [](const Change& change) { return std::pair(change.node, change.time_step); });
    Table live;
    for (size_t index = 0; index + 1 < changes.size(); ++index) {
      const Change& change = changes[index];
      const Change& next = changes[index + 1];
      if (index == 0 || changes[index - 1].node != change.node)
        live = Table(1, new_.state_counts[change.node]);
      add_row(views[change.view], change.sign, live.row(0));
      if (next.node == change.node && next.time_step > change.time_step && !live.is_zero())
        add_usage(Term::kUnary, change.node, live, change.time_step, next.time_step);
    }
    for (std::vector<double>* profile : {&least_, &most_}) {
      std::partial_sum(profile->begin(), profile->end(), profile->begin());
      for (size_t time_step = 0; time_step < old_.reserved.size(); ++time_step)
        (*profile)[time_step] += old_.reserved[time_step];
    }
    keep_time_steps(telling_time_steps(limit));
  }

  /// Drops each time step that cannot pass the limit, or that holds no more than a neighbour whatever is
  /// chosen.
  std::vector<int> telling_time_steps(double limit) const {
    std::vector<bool> begins(old_.time_steps + 1);
    std::vector<bool> ends(old_.time_steps + 1);
    for (const Usage& usage : new_.usages) begins[usage.begin] = ends[usage.end] = true;
    std::vector<int> kept;
    bool has_begun = false;
    bool has_ended = false;  // Both since the last time step kept.
    for (int time_step = 0; time_step < old_.time_steps; ++time_step) {
      has_begun |= begins[time_step];
      has_ended |= ends[time_step];
      if (most_[time_step] <= limit) continue;
      if (!kept.empty() && !has_begun && least_[time_step] <= least_[kept.back()]) continue;
      if (!kept.empty() && !has_ended && least_[time_step] >= least_[kept.back()]) kept.pop_back();
      kept.push_back(time_step);
      has_begun = has_ended = false;
    }
    return kept;
  }

  void keep_time_steps(const std::vector<int>& kept) {
    std::vector<int> kept_before(old_.time_steps + 1);
    for (const int time_step : kept) {
      new_.reserved.push_back(least_[time_step]);
      new_.original_time_steps.push_back(
          old_.original_time_steps.empty() ? time_step : old_.original_time_steps[time_step]);
      kept_before[time_step + 1] = 1;
    }
    std::partial_sum(kept_before.begin(), kept_before.end(), kept_before.begin());
    new_.time_steps = std::max(1, count(kept));
    new_.reserved.resize(new_.time_steps);
    new_.original_time_steps.resize(new_.time_steps);
    for (Usage& usage : new_.usages) usage = {usage.bytes, kept_before[usage.begin], kept_before[usage.end]};
    std::erase_if(new_.usages, [](const Usage& usage) { return usage.begin == usage.end; });
  }

  const Problem& old_;
  const Substitution& substitution_;
  Problem new_;
  std::vector<size_t> unary_start_;
  std::vector<double> unary_;
  std::vector<double> least_, most_;  ///< By time step; at first as differences.
};

}  // namespace

Problem substitute(const Problem& problem, const Substitution& substitution, double limit) {
  return Normalizer(problem, substitution).run(limit);
}

}  // namespace dtplan::solver
