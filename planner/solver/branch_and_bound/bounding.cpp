#include "planner/solver/branch_and_bound/bounding.h"

#include <cmath>
#include <optional>
#include <vector>

#include "planner/solver/branch_and_bound/presolve.h"
#include "planner/solver/branch_and_bound/relaxation.h"
#include "planner/solver/branch_and_bound/substitution.h"
#include "planner/solver/core/cutting_planes.h"
#include "planner/solver/core/effort.h"
#include "planner/solver/core/incidence.h"
#include "planner/solver/core/local_search.h"

namespace dtplan::solver {
namespace {

struct Split {
  int node = 0;
  std::vector<bool> is_first;  ///< By state. The first side is the more promising.
  double stake = 0;            ///< How much the cost varies with it.
};

using Trial = CuttingPlanes::Trial;

/// Branching for a duality gap, where only a mixture of choices fits at the bound's cost. Takes the node
/// whose memory, weighted by the multipliers, varies most over the mixture, and parts its lighter states from
/// its heavier.
std::optional<Split> split_by_memory(const Problem& problem, double limit, const CuttingPlanes& search) {
  Multipliers multipliers = search.best_multipliers();
  // A time step that has no multiplier yet may be all that keeps the mixture from being one choice.
  const double trace = multipliers.total() > 0 ? multipliers.total() / 100 : 1;
  std::vector<const Trial*> mixture;
  for (const Trial& trial : search.trials()) {
    if (trial.weight == 0) continue;
    mixture.push_back(&trial);
    if (trial.peak > limit) multipliers.add(overflows(trial.profile, limit)[0], trace);
  }
  if (mixture.size() < 2) return std::nullopt;
  const Choice& main_choice = std::ranges::max(mixture, {}, &Trial::weight)->choice;
  const std::vector<double> of_usage = multipliers.of_usages(problem);
  const Incidence incidence(problem);

  std::optional<Split> best;
  double widest = 0;
  std::vector<double> worth;
  for (int node = 0; node < problem.node_count(); ++node) {
    worth.assign(problem.state_counts[node], 0);
    for (const int usage : incidence.usages(node)) {
      if (of_usage[usage] == 0) continue;
      const Side side(problem, problem.usages[usage].bytes, node);
      const int other = side.other() == Term::kUnary ? 0 : main_choice[side.other()];
      for (int state = 0; state < count(worth); ++state) worth[state] += of_usage[usage] * side(state, other);
    }
    double low = worth[main_choice[node]];
    double high = low;
    double mean = 0;
    for (const Trial* trial : mixture) {
      low = std::min(low, worth[trial->choice[node]]);
      high = std::max(high, worth[trial->choice[node]]);
      mean += trial->weight * worth[trial->choice[node]];
    }
    const double spread = std::sqrt(std::max((high - mean) * (mean - low), 0.0)) + 1e-3 * (high - low);
    const double cut = std::clamp(mean, low, low + 0.999 * (high - low));
    if (spread <= widest || cut >= high) continue;
    widest = spread;
    best = {node, {}, spread};
    for (const double value : worth)
      best->is_first.push_back((value <= cut) == (worth[main_choice[node]] <= cut));
  }
  return best;
}

/// Branching for a loose linear relaxation, where no choice reaches the bound even at its multipliers. Takes
/// a node with many neighbours whose best two states nearly tie, and parts its best state from the rest.
Split split_by_ambiguity(const Problem& problem, const Relaxation& relaxation) {
  const double blur = std::max(relaxation.value() - relaxation.bound(), 1.0) / problem.node_count();
  int best = 0;
  double best_score = -1;
  for (int node = 0; node < problem.node_count(); ++node) {
    const int chosen = relaxation.best()[node];
    double rival = std::numeric_limits<double>::infinity();
    for (int state = 0; state < problem.state_counts[node]; ++state) {
      if (state != chosen) rival = std::min(rival, relaxation.bound_with(node, state));
    }
    const double lead = std::max(rival - relaxation.bound_with(node, chosen), 0.0);
    const double degree = std::max(relaxation.degree(node), 1);
    const double score = degree / (blur + lead / degree);
    if (score > best_score) best = node;
    best_score = std::max(best_score, score);
  }
  Split split{best, std::vector<bool>(problem.state_counts[best])};
  split.is_first[relaxation.best()[best]] = true;
  return split;
}

using Trial = CuttingPlanes::Trial;

/// Costs are whole numbers, so a bound is rounded up, after this much is taken off for rounding errors.
constexpr double kMargin = 0.25;
/// Precisions for Relaxation::descend: rough while the multipliers are far from the best, since the next
/// round overwrites its answer, and fine for the bound that is kept.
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
    // Cutting planes have a slow tail. They stop once they promise under `kClose` of the gap, or after so
    // many rounds; branching closes the rest.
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
      ambiguous_ = split_by_ambiguity(problem_, relaxation_);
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
    const Split& split = by_memory ? *by_memory : ambiguous_;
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
  Split ambiguous_;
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
