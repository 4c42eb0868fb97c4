#include "planner/solver/branch_and_bound/relaxation.h"

#include <array>
#include <cmath>
#include <numeric>

#include "planner/solver/branch_and_bound/block_moves.h"

namespace dtplan::solver {

double gap_to_close(double bound, double cutoff, const Problem& problem) {
  constexpr double kLikelyGap = 0.02;
  return std::max(std::min(cutoff - bound, kLikelyGap * std::abs(bound - problem.constant)), 1.0);
}

Relaxation::Relaxation(const Problem& problem, double limit, uint64_t seed)
    : problem_(problem),
      limit_(limit),
      messages_(build_model()),
      random_(seed),
      work_(8 * messages_.sweep_work()) {}

const PairwiseModel& Relaxation::build_model() {
  const int nodes = problem_.node_count();
  unaries_.resize(nodes);
  transposes_.resize(problem_.tables.size());
  for (int node = 0; node < nodes; ++node) {
    unaries_[node] = problem_.tables[problem_.costs[node].table];
    model_.nodes.push_back({&unaries_[node], node});
  }
  const auto edges = std::span(problem_.costs).subspan(nodes);
  for (const Term& edge : edges) {
    const Table& table = problem_.tables[edge.table];
    if (transposes_[edge.table].rows() == 0) transposes_[edge.table] = table.transposed();
    model_.edges.push_back({edge.row_node, edge.column_node, &table, &transposes_[edge.table], edge.table});
  }
  HashMap<std::array<int, 2>, int> priced;
  const auto ends = [](const Term& term) { return std::array{term.row_node, term.column_node}; };
  for (int index = 0; index < count(problem_.usages); ++index) {
    const Term& bytes = problem_.usages[index].bytes;
    if (bytes.is_unary()) continue;
    const int found = memoized(priced, ends(bytes), [&] {
      const auto cost = std::ranges::lower_bound(edges, ends(bytes), {}, ends);
      const bool has_cost = cost != edges.end() && ends(*cost) == ends(bytes);
      if (!has_cost) model_.edges.push_back({bytes.row_node, bytes.column_node, nullptr, nullptr, -1});
      PricedEdge& edge = priced_edges_.emplace_back();
      edge.edge = has_cost ? static_cast<int>(cost - edges.begin()) : count(model_.edges) - 1;
      edge.table = has_cost ? cost->table : -1;
      edge.from_u = Table(problem_.state_counts[bytes.row_node], problem_.state_counts[bytes.column_node]);
      edge.from_v = Table(edge.from_u.columns(), edge.from_u.rows());
      model_.edges[edge.edge].from_u = &edge.from_u;
      model_.edges[edge.edge].from_v = &edge.from_v;
      return count(priced_edges_) - 1;
    });
    priced_edges_[found].usages.push_back(index);
  }
  return model_;
}

void Relaxation::set_multipliers(const Multipliers& multipliers) {
  const std::vector<double> of_usage = multipliers.of_usages(problem_);
  for (int node = 0; node < problem_.node_count(); ++node)
    unaries_[node] = problem_.tables[problem_.costs[node].table];
  for (size_t index = 0; index < of_usage.size(); ++index) {
    const Term& bytes = problem_.usages[index].bytes;
    if (of_usage[index] > 0 && bytes.is_unary())
      unaries_[bytes.column_node].add(problem_.tables[bytes.table], of_usage[index]);
  }
  for (PricedEdge& edge : priced_edges_) {
    std::vector<double> wanted;
    for (const int usage : edge.usages) wanted.push_back(of_usage[usage]);
    if (wanted == edge.multipliers) continue;
    edge.from_u =
        edge.table >= 0 ? problem_.tables[edge.table] : Table(edge.from_u.rows(), edge.from_u.columns());
    for (const int usage : edge.usages)
      edge.from_u.add(problem_.tables[problem_.usages[usage].bytes.table], of_usage[usage]);
    edge.from_v = edge.from_u.transposed();
    edge.multipliers = std::move(wanted);
  }
  const double refund = multipliers.refund(problem_, limit_);
  model_.constant = problem_.constant - refund;
  rounding_ = 1e-12 * (problem_.constant + refund);
  messages_.restart();
  bound_ = -std::numeric_limits<double>::infinity();
  value_ = best_.empty() ? -bound_ : model_.energy(best_);
  work_ += messages_.sweep_work() / 2 + 10 * static_cast<double>(of_usage.size());
}

void Relaxation::offer(const Choice& choice) {
  if (best_.empty()) best_ = choice;
  fuse(model_, messages_, choice, best_);
  value_ = model_.energy(best_);
}

void Relaxation::descend(double cutoff, double precision, const Effort& effort) {
  constexpr int kSweepsARound = 6;
  constexpr int kMaxRounds = 100;
  constexpr int kForests = 2;
  const auto least_gain = [&] { return precision * gap_to_close(bound_, cutoff, problem_); };
  const auto is_over = [&] {
    return bound_ >= cutoff || value_ - bound_ <= least_gain() || effort.is_out_of_time();
  };
  Choice decoded;
  for (int round = 0; round < kMaxRounds; ++round) {
    const double before = bound_;
    for (int sweep = 0; sweep < kSweepsARound && (sweep == 0 || !is_over()); ++sweep) {
      const double bound = messages_.sweep();
      bound_ = std::max(bound_, bound - rounding_ - 1e-12 * std::abs(bound));
      work_ += messages_.sweep_work();
    }
    if (!best_.empty() && is_over()) return;
    offer(decoded = messages_.decode());
    work_ += messages_.sweep_work();
    if (is_over()) return;
    if (bound_ - before < kSweepsARound * least_gain()) break;
  }
  for (int pass = 0; pass < kForests && !effort.is_out_of_time(); ++pass) {
    improve_forest(model_, messages_, random_, decoded);
    offer(decoded);
    improve_forest(model_, messages_, random_, best_);
    work_ += 4 * messages_.sweep_work();
  }
  value_ = model_.energy(best_);
}

}  // namespace dtplan::solver
