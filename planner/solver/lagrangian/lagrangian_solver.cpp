#include "planner/solver/lagrangian/lagrangian_solver.h"

#include <array>
#include <cmath>
#include <deque>
#include <limits>
#include <numeric>
#include <vector>

#include "planner/solver/core/message_passing.h"
#include "planner/solver/lagrangian/bucket_elimination.h"
#include "planner/solver/lagrangian/reduced_problem.h"

namespace dtplan::solver {
namespace {

/// A model in which nodes with like tables and like surroundings are one weighted node, so that a stack of
/// equal layers is one layer. Its choices are choices of the whole model. Its bound holds only for plans that
/// treat the layers alike, but its messages start the whole model close to a bound that holds for all.
class Folding {
 public:
  /// `whole` must outlive this.
  explicit Folding(const PairwiseModel& whole);

  const PairwiseModel& model() const { return folded_; }

  Choice project(const Choice& choice) const;
  Choice lift(const Choice& folded_choice) const;
  /// Sets each folded message to the mean of those that it stands for.
  void project(MessagePassing& whole, MessagePassing& folded) const;
  void lift(MessagePassing& folded, MessagePassing& whole) const;

 private:
  static constexpr int kInsideNode = -1;  ///< An edge between two nodes that were folded into one.

  PairwiseModel folded_;
  std::vector<int> node_class_, edge_class_;
  std::deque<Table> merged_costs_;
};

/// Colour refinement, stopped early: run to the end, it would tell every layer by its distance from the
/// first.
std::vector<uint64_t> colours_of(const PairwiseModel& model) {
  // Layers within this many edges of an end stay apart. More folds less; fewer merges nodes that choose
  // differently.
  constexpr int kRadius = 3;
  std::vector<uint64_t> colours;
  for (const PairwiseModel::Node& node : model.nodes) colours.push_back(mix(1, node.table_id));
  for (int round = 0; round < kRadius; ++round) {
    std::vector<uint64_t> around(colours.size());
    for (const PairwiseModel::Edge& edge : model.edges) {
      around[edge.u] += mix(mix(2, edge.table_id), colours[edge.v]);
      around[edge.v] += mix(mix(3, edge.table_id), colours[edge.u]);
    }
    for (size_t node = 0; node < colours.size(); ++node) colours[node] = mix(colours[node], around[node]);
  }
  return colours;
}

Folding::Folding(const PairwiseModel& whole) {
  folded_.constant = whole.constant;
  const std::vector<uint64_t> colours = colours_of(whole);
  HashMap<std::array<uint64_t, 2>, int> node_classes;
  for (size_t index = 0; index < colours.size(); ++index) {
    const PairwiseModel::Node& node = whole.nodes[index];
    node_class_.push_back(memoized(node_classes, {colours[index], static_cast<uint64_t>(node.table_id)}, [&] {
      return push_indexed(folded_.nodes, {node.costs, node.table_id, 0});
    }));
    folded_.nodes[node_class_.back()].weight += node.weight;
  }
  HashMap<std::array<int, 3>, int> edge_classes;
  for (const PairwiseModel::Edge& edge : whole.edges) {
    const int u = node_class_[edge.u];
    const int v = node_class_[edge.v];
    if (u == v) {
      PairwiseModel::Node& node = folded_.nodes[u];
      node.costs = &merged_costs_.emplace_back(Table::filled(1, node.states(), [&](int, int state) {
        return (*node.costs)(0, state) + (*edge.from_u)(state, state) * edge.weight / node.weight;
      }));
      edge_class_.push_back(kInsideNode);
      continue;
    }
    edge_class_.push_back(memoized(edge_classes, {u, v, edge.table_id}, [&] {
      return push_indexed(folded_.edges, {u, v, edge.from_u, edge.from_v, edge.table_id, 0});
    }));
    folded_.edges[edge_class_.back()].weight += edge.weight;
  }
}

Choice Folding::project(const Choice& choice) const {
  Choice folded_choice(folded_.nodes.size());
  for (size_t node = 0; node < choice.size(); ++node) folded_choice[node_class_[node]] = choice[node];
  return folded_choice;
}

Choice Folding::lift(const Choice& folded_choice) const {
  Choice choice;
  for (const int node_class : node_class_) choice.push_back(folded_choice[node_class]);
  return choice;
}

void Folding::project(MessagePassing& whole, MessagePassing& folded) const {
  std::ranges::fill(folded.all_messages(), 0);
  for (int edge = 0; edge < count(edge_class_); ++edge) {
    if (edge_class_[edge] == kInsideNode) continue;
    const std::span<const double> source = whole.messages(edge);
    const std::span<double> mean = folded.messages(edge_class_[edge]);
    const double share = 1 / folded_.edges[edge_class_[edge]].weight;
    for (size_t i = 0; i < mean.size(); ++i) mean[i] += share * source[i];
  }
}

void Folding::lift(MessagePassing& folded, MessagePassing& whole) const {
  for (int edge = 0; edge < count(edge_class_); ++edge) {
    if (edge_class_[edge] != kInsideNode)
      std::ranges::copy(folded.messages(edge_class_[edge]), whole.messages(edge).begin());
  }
}

/// Gaps and gains below this share of the energy are not worth more work.
constexpr double kTolerance = 2e-5;

std::optional<Choice> solve_exactly(const PairwiseModel& model) {
  // Combinations of states: a few milliseconds' worth. Beyond that, message passing is the quicker.
  constexpr double kWorkLimit = 2e6;
  double least_work = 0;
  for (const PairwiseModel::Node& node : model.nodes) least_work += std::pow(node.states(), 3);
  if (least_work > kWorkLimit) return std::nullopt;
  std::vector<std::vector<int>> all_states;
  for (const PairwiseModel::Node& node : model.nodes) all_states.push_back(indices(node.states()));
  const BucketElimination elimination(model, std::move(all_states), kWorkLimit);
  if (!elimination.is_complete() || elimination.work() > kWorkLimit) return std::nullopt;
  return elimination.solve();
}

/// Raises the bound by message passing, and lowers the energy with what the messages suggest.
class Descent {
 public:
  /// `start` may be empty.
  Descent(const PairwiseModel& model, MessagePassing& messages, Choice start)
      : model_(model), messages_(messages), best_(std::move(start)) {
    if (!best_.empty()) energy_ = model.energy(best_);
  }

  void run(int max_sweeps, const Effort& effort) {
    // Decoding costs about as much as a sweep, so it is done once in several.
    constexpr int kSweepsARound = 5;
    for (int sweeps = 0; sweeps < max_sweeps; sweeps += kSweepsARound) {
      const double before = bound_;
      for (int i = 0; i < std::min(kSweepsARound, max_sweeps); ++i)
        bound_ = std::max(bound_, messages_.sweep());
      latest_ = messages_.decode();
      offer(latest_);
      if (is_closed() || effort.is_out_of_time()) return;
      if (bound_ - before < std::max(tolerance() / 4, (energy_ - bound_) / 100)) return;
    }
  }

  /// Solves exactly over each node's few most promising states. That settles ties, which decoding gets wrong.
  void refine(int shortlist_length, double table_limit) {
    if (is_closed()) return;
    std::vector<std::vector<int>> shortlists;
    std::vector<int> ranked;
    for (int node = 0; node < count(best_); ++node) {
      std::vector<int>& list = shortlists.emplace_back(1, best_[node]);
      if (latest_[node] != best_[node]) list.push_back(latest_[node]);
      const double* beliefs = messages_.beliefs(node);
      ranked.resize(model_.nodes[node].states());
      std::iota(ranked.begin(), ranked.end(), 0);
      const int wanted = std::min(shortlist_length, count(ranked));
      std::ranges::partial_sort(ranked, ranked.begin() + wanted, {},
                                [&](int state) { return std::pair(beliefs[state], state); });
      for (int rank = 0; rank < wanted && count(list) < wanted; ++rank) {
        if (beliefs[ranked[rank]] > energy_ - bound_) break;  // No better choice can have this state.
        if (std::ranges::count(list, ranked[rank]) == 0) list.push_back(ranked[rank]);
      }
    }
    offer(BucketElimination(model_, std::move(shortlists), table_limit).solve());
  }

  const Choice& best() const { return best_; }
  double bound() const { return bound_; }

 private:
  double tolerance() const { return kTolerance * std::abs(energy_); }
  bool is_closed() const { return energy_ - bound_ <= tolerance() / 100; }
  void offer(const Choice& choice) {
    const double energy = model_.energy(choice);
    if (energy >= energy_) return;
    energy_ = energy;
    best_ = choice;
  }

  const PairwiseModel& model_;
  MessagePassing& messages_;
  Choice best_, latest_;
  double energy_ = std::numeric_limits<double>::infinity();
  double bound_ = -std::numeric_limits<double>::infinity();
};

}  // namespace

LagrangianSolver::Answer LagrangianSolver::solve(const std::vector<double>& usage_multipliers, Depth depth) {
  const ReducedProblem reduced(problem_, usage_multipliers, effort_.threads);
  const PairwiseModel& core = reduced.core();
  if (const std::optional<Choice> exact = solve_exactly(core)) {
    return {reduced.expand(*exact), core.energy(*exact), core.energy(*exact)};
  }

  MessagePassing messages(core);
  if (last_messages_.size() == messages.all_messages().size()) messages.all_messages().swap(last_messages_);
  Choice choice = last_choice_.empty() ? Choice{} : reduced.project(last_choice_);
  const Folding folding(core);
  // Folding pays for its second model only if it removes a third of the edges. A folded model gets most of
  // the sweeps, and leaves few for the whole. Table limits allow six nodes of full shortlists: 4^6 or 3^6.
  const bool folds = 3 * folding.model().edges.size() < 2 * core.edges.size();
  if (folds) {
    MessagePassing folded_messages(folding.model());
    folding.project(messages, folded_messages);
    Descent folded(folding.model(), folded_messages, choice.empty() ? Choice{} : folding.project(choice));
    folded.run(200, effort_);
    folded.refine(4, 4096);
    folding.lift(folded_messages, messages);
    Choice lifted = folding.lift(folded.best());
    if (choice.empty() || core.energy(lifted) < core.energy(choice)) choice = std::move(lifted);
  }
  Descent whole(core, messages, std::move(choice));
  if (folds && depth == Depth::quick) {
    whole.run(1, effort_);
  } else {
    whole.run(folds ? 40 : 200, effort_);
    whole.refine(folds ? 3 : 4, folds ? 729 : 4096);
  }
  last_choice_ = reduced.expand(whole.best());
  Answer answer{last_choice_, core.energy(whole.best()), whole.bound()};
  last_messages_ = std::move(messages.all_messages());
  return answer;
}

}  // namespace dtplan::solver
