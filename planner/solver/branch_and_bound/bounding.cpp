#include "planner/solver/branch_and_bound/bounding.h"

#include <cmath>

#include "planner/solver/branch_and_bound/branching.h"
#include "planner/solver/branch_and_bound/presolve.h"
#include "planner/solver/branch_and_bound/pruning.h"
#include "planner/solver/core/local_search.h"

namespace dtplan::solver {
namespace {

using Trial = CuttingPlanes::Trial;

/// Costs are whole numbers, so a bound is rounded up, after this much is taken off for rounding errors.
constexpr double kMargin = 0.25;
/// Precisions for Relaxation::descend.
constexpr double kRough = 0.03;
constexpr double kFine = 0.003;

StateLists allowed_states(const Problem& problem, const Branch& branch) {
  StateLists lists(problem.node_count());
  auto is_allowed = branch.is_allowed.begin();
  for (int node = 0; node < problem.node_count(); ++node) {
    for (int state = 0; state < problem.state_counts[node]; ++state) {
      if (*is_allowed++) lists[node].push_back(state);
    }
  }
  return lists;
}

/// Works on one presolved branch.
class Bounder {
 public:
  Bounder(const Problem& whole, const Presolved& presolved, const Branch& branch,
          const BoundingOptions& options, Bounded& result)
      : whole_(whole),
        presolved_(presolved),
        problem_(presolved.problem),
        options_(options),
        result_(result),
        multipliers_(branch.multipliers.from_original(problem_)),
        relaxation_(problem_, options.limit, options.seed),
        search_(problem_, options.limit, multipliers_),
        bound_(branch.bound) {
    for (const int states : problem_.state_counts) state_bounds_.emplace_back(states, branch.bound);
  }

  void run() {
    search_multipliers();
    if (!is_closed()) mix_trials();
    if (!is_closed()) split();
    result_.work += relaxation_.work();
  }

 private:
  /// A bound that reaches this shows that nothing is cheaper than the best.
  double closing_bound() const { return result_.best_cost - (1 - 2 * kMargin); }
  bool is_closed() const { return bound_ >= closing_bound(); }

  void offer(const Choice& choice, double cost) {
    if (cost >= result_.best_cost) return;
    result_.best = presolved_.expand(choice);
    result_.best_cost = cost;
  }

  void search_multipliers() {
    constexpr int kMaxRounds = 24;
    constexpr double kClose = 0.05;
    for (int round = 0; round < kMaxRounds; ++round) {
      relaxation_.set_multipliers(multipliers_);
      if (round > 0) relaxation_.offer(search_.cheapest().choice);
      relaxation_.descend(closing_bound(), precision_, options_.effort);
      note_bounds();
      const Trial& trial = search_.add(relaxation_.best());
      if (trial.peak <= options_.limit) offer(trial.choice, trial.cost);
      result_.work += 5 * (count(problem_.costs) + count(problem_.usages) + problem_.time_steps) + 3000;
      if (options_.on_progress) options_.on_progress(result_, std::min(bound_, result_.best_cost));
      if (is_closed() || options_.effort.is_out_of_time()) return;
      const std::optional<Multipliers> next =
          search_.next(kClose * gap_to_close(bound_, closing_bound(), problem_));
      if ((!next && precision_ == kFine) || relaxation_.work() > options_.max_work) return;
      // Rough answers are enough while the multipliers are far from the best.
      if (!next || search_.promise() < kClose * (bound_ - problem_.constant)) precision_ = kFine;
      multipliers_ = next.value_or(search_.best_multipliers());
    }
  }

  void note_bounds() {
    if (relaxation_.bound() > own_bound_) {
      own_bound_ = relaxation_.bound();
      best_multipliers_ = multipliers_;
      unsettled_ = relaxation_.value() - relaxation_.bound();
      doubtful_ = split_by_doubt(problem_, relaxation_);
    }
    bound_ = std::max(bound_, own_bound_);
    for (int node = 0; node < problem_.node_count(); ++node) {
      for (int state = 0; state < problem_.state_counts[node]; ++state)
        state_bounds_[node][state] =
            std::max(state_bounds_[node][state], relaxation_.bound_with(node, state));
    }
  }

  /// Multipliers find choices on either side of the limit, and the best usually lies between them.
  void mix_trials() {
    const Trial* base = nullptr;
    for (const Trial& trial : search_.trials()) {
      if (trial.weight > 0) result_.near_misses.push_back(presolved_.expand(trial.choice));
      if (trial.peak <= options_.limit && (base == nullptr || trial.cost < base->cost)) base = &trial;
    }
    if (base == nullptr) return;
    const LocalSearch local(problem_, options_.limit);
    Choice mixed = base->choice;
    for (const Trial& donor : search_.trials()) {
      if (donor.weight == 0 || &donor == base || options_.effort.is_out_of_time()) continue;
      mixed = local.recombine(mixed, donor.choice);
      result_.work += 100 * count(problem_.costs);
    }
    offer(mixed, problem_.cost(mixed));
  }

  void split() {
    // Memory is the better cut unless most of the gap is the relaxation's own.
    std::optional<Split> by_memory = split_by_memory(problem_, options_.limit, search_);
    if (by_memory && unsettled_ > std::max((result_.best_cost - own_bound_) / 2, 3 * by_memory->stake))
      by_memory.reset();
    const Split& split = by_memory ? *by_memory : doubtful_;
    const Substitution origin = presolved_.composed();
    for (const bool is_first : {true, false}) {
      add_child(origin, [&](int node, int state) {
        return state_bounds_[node][state] < closing_bound() &&
               (node != split.node || split.is_first[state] == is_first);
      });
    }
  }

  template <class IsKept>
  void add_child(const Substitution& origin, const IsKept& is_kept) {
    Branch child{{}, best_multipliers_.to_original(problem_), bound_};
    for (int node = 0; node < problem_.node_count(); ++node) {
      double least = std::numeric_limits<double>::infinity();
      for (int state = 0; state < problem_.state_counts[node]; ++state) {
        if (is_kept(node, state)) least = std::min(least, state_bounds_[node][state]);
      }
      child.bound = std::max(child.bound, least);
    }
    child.bound = std::ceil(child.bound - kMargin);
    if (child.bound >= result_.best_cost) return;
    for (int node = 0; node < whole_.node_count(); ++node) {
      const size_t first = child.is_allowed.size();
      child.is_allowed.resize(first + whole_.state_counts[node]);
      const std::vector<int>& states = origin.list(origin.list_of(node));
      for (int state = 0; state < count(states); ++state) {
        if (origin.source(node) == Substitution::kFixed || is_kept(origin.source(node), state))
          child.is_allowed[first + states[state]] = true;
      }
    }
    result_.children.push_back(std::move(child));
  }

  const Problem& whole_;
  const Presolved& presolved_;
  const Problem& problem_;
  const BoundingOptions& options_;
  Bounded& result_;
  Multipliers multipliers_, best_multipliers_;
  Relaxation relaxation_;
  CuttingPlanes search_;
  double precision_ = multipliers_.total() > 0 ? kFine : kRough;
  double bound_;
  double own_bound_ = -std::numeric_limits<double>::infinity();  ///< Without the parent's.
  double unsettled_ = 0;  ///< How far the best choice was above the bound, at the best multipliers.
  Split doubtful_;
  std::vector<std::vector<double>> state_bounds_;
};

}  // namespace

Bounded bound_branch(const Problem& problem, const Branch& branch, const BoundingOptions& options) {
  Bounded result{std::nullopt, std::min(options.cutoff, problem.prohibitive)};
  const std::optional<Presolved> presolved =
      presolve(problem, Substitution::keeping(allowed_states(problem, branch)), options.limit, options.cutoff,
               options.effort, result.work);
  if (!presolved) return result;
  if (presolved->problem.node_count() == 0) {
    result.best = presolved->expand({});
    result.best_cost = presolved->problem.constant;
  } else if (options.effort.is_out_of_time()) {
    result.children.push_back(branch);
  } else {
    Bounder(problem, *presolved, branch, options, result).run();
  }
  return result;
}

}  // namespace dtplan::solver
