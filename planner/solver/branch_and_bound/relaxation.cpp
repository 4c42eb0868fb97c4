#include "planner/solver/branch_and_bound/relaxation.h"

#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "planner/solver/core/lanes.h"
#include "planner/solver/core/message_passing.h"
#include "planner/solver/core/min_plus.h"
#include "planner/solver/core/random.h"

namespace dtplan::solver {
namespace {

using Port = MessagePassing::Port;

/// A node, and its parent's port towards it.
struct Candidate {
  int node, parent;
  const Port* from_parent;
};

/// Grows trees that do not touch, parents first.
std::vector<Candidate> random_forest(const MessagePassing& graph, int nodes, Random& random) {
  std::vector<Candidate> forest;
  std::vector<Candidate> frontier;
  std::vector<int> touched(nodes);  // By how many of the forest's nodes; a member counts as many.
  const int first = random.below(nodes);
  for (int offset = 0; offset < nodes; ++offset) {
    const int root = (first + offset) % nodes;
    if (touched[root] == 0) frontier.push_back({root, -1, nullptr});
    while (!frontier.empty()) {
      std::swap(frontier[random.below(count(frontier))], frontier.back());
      const Candidate branch = frontier.back();
      frontier.pop_back();
      if (touched[branch.node] > 1) continue;
      touched[branch.node] = 2;
      forest.push_back(branch);
      for (const Port& port : graph.ports(branch.node)) {
        if (++touched[port.other] == 1) frontier.push_back({port.other, branch.node, &port});
      }
    }
  }
  return forest;
}

/// Block coordinate descent: picks a random set of nodes with no cycle among them, and gives them their best
/// states given the rest, by dynamic programming. Only the adjacency of `graph` is used.
void improve_forest(const PairwiseModel& model, const MessagePassing& graph, Random& random, Choice& choice) {
  if (choice.empty()) return;
  const std::vector<Candidate> forest = random_forest(graph, count(choice), random);
  std::vector<int> start(choice.size(), -1);
  int cells = 0;
  int widest = 0;
  for (const Candidate& branch : forest) {
    const int stride = model.nodes[branch.node].costs->stride();
    start[branch.node] = std::exchange(cells, cells + stride);
    widest = std::max(widest, stride);
  }
  Cells scores(cells);
  Cells message(widest);
  for (auto branch = forest.rbegin(); branch != forest.rend(); ++branch) {
    const PairwiseModel::Node& own = model.nodes[branch->node];
    double* score = &scores[start[branch->node]];
    lanes::add_scaled<2>(score, own.costs->row(0), own.weight, own.costs->stride());
    for (const Port& port : graph.ports(branch->node)) {
      if (start[port.other] < 0)
        lanes::add_scaled<2>(score, port.from_other->row(choice[port.other]), port.weight,
                             own.costs->stride());
    }
    if (branch->parent < 0) continue;
    const Port& port = *branch->from_parent;
    for (int state = 0; state < own.states(); ++state) score[state] /= port.weight;
    min_plus(score, *port.from_other, message.data());
    lanes::add_scaled<2>(&scores[start[branch->parent]], message.data(), port.weight,
                         port.from_other->stride());
  }
  for (const Candidate& branch : forest) {
    double* score = &scores[start[branch.node]];
    const int states = model.nodes[branch.node].states();
    for (int state = 0; branch.parent >= 0 && state < states; ++state)
      score[state] += (*branch.from_parent->from_other)(state, choice[branch.parent]);
    const int best = argmin(score, states);
    if (score[best] < score[choice[branch.node]]) choice[branch.node] = best;
  }
}

/// A fusion move: takes over each connected part in which `donor` differs and is cheaper.
void fuse(const PairwiseModel& model, const MessagePassing& graph, const Choice& donor, Choice& choice) {
  std::vector<bool> is_seen(choice.size());
  std::vector<int> part;
  for (int first = 0; first < count(choice); ++first) {
    if (is_seen[first] || donor[first] == choice[first]) continue;
    is_seen[first] = true;
    part.assign(1, first);
    double change = 0;
    for (size_t next = 0; next < part.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows.
      const int node = part[next];
      const PairwiseModel::Node& own = model.nodes[node];
      change += own.weight * ((*own.costs)(0, donor[node]) - (*own.costs)(0, choice[node]));
      for (const Port& port : graph.ports(node)) {
        const bool is_inside = donor[port.other] != choice[port.other];
        if (is_inside && !is_seen[port.other]) part.push_back(port.other);
        if (is_inside) is_seen[port.other] = true;
        if (is_inside && port.other < node) continue;
        const Table& table = *port.from_other;
        change +=
            port.weight * (table(donor[port.other], donor[node]) - table(choice[port.other], choice[node]));
      }
    }
    if (change >= 0) continue;
    for (const int node : part) choice[node] = donor[node];
  }
}

}  // namespace

double gap_to_close(double bound, double cutoff, const Problem& problem) {
  // Until a good choice is known the cutoff is far too high, and every gain would look negligible beside it.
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
  HashMap<std::array<int, 2>, int> edge_ids;
  const auto ends = [](const Term& term) { return std::array{term.row_node, term.column_node}; };
  for (int index = 0; index < count(problem_.usages); ++index) {
    const Term& bytes = problem_.usages[index].bytes;
    if (bytes.is_unary()) continue;
    const int found = memoized(edge_ids, ends(bytes), [&] {
      const auto cost = std::ranges::lower_bound(edges, ends(bytes), {}, ends);
      const bool has_cost = cost != edges.end() && ends(*cost) == ends(bytes);
      if (!has_cost) model_.edges.push_back({bytes.row_node, bytes.column_node, nullptr, nullptr, -1});
      RelaxedEdge& edge = relaxed_edges_.emplace_back();
      edge.edge = has_cost ? static_cast<int>(cost - edges.begin()) : count(model_.edges) - 1;
      edge.table = has_cost ? cost->table : -1;
      edge.from_u = Table(problem_.state_counts[bytes.row_node], problem_.state_counts[bytes.column_node]);
      edge.from_v = Table(edge.from_u.columns(), edge.from_u.rows());
      model_.edges[edge.edge].from_u = &edge.from_u;
      model_.edges[edge.edge].from_v = &edge.from_v;
      return count(relaxed_edges_) - 1;
    });
    relaxed_edges_[found].usages.push_back(index);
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
  for (RelaxedEdge& edge : relaxed_edges_) {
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
  // Decoding costs a sweep, so it is done once a round. The cap on rounds is a guard: a small gain ends them.
  constexpr int kSweepsARound = 6;
  constexpr int kMaxRounds = 100;
  // Each pass is charged four sweeps. One forest leaves many nodes out, so there is a second.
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
