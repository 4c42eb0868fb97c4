#include "planner/solver/lagrangian/lagrangian_solver.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "planner/solver/lagrangian/bucket_elimination.h"
#include "planner/solver/lagrangian/folding.h"
#include "planner/solver/lagrangian/reduced_problem.h"

namespace dtplan::solver {
namespace {

/// Gaps and gains below this share of the energy are not worth more work.
constexpr double kTolerance = 2e-5;

std::optional<Choice> solve_exactly(const PairwiseModel& model) {
  constexpr double kWorkLimit = 2e6;
  double least_work = 0;
  for (const PairwiseModel::Node& node : model.nodes) least_work += std::pow(node.states(), 3);
  if (least_work > kWorkLimit) return std::nullopt;
  std::vector<std::vector<int>> all_states;
  for (const PairwiseModel::Node& node : model.nodes) {
    all_states.emplace_back(node.states());
    std::iota(all_states.back().begin(), all_states.back().end(), 0);
  }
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
