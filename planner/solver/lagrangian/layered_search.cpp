#include "planner/solver/lagrangian/layered_search.h"

#include <cmath>

#include "planner/base/log.h"
#include "planner/solver/branch_and_bound/tree_search.h"
#include "planner/solver/core/cutting_planes.h"
#include "planner/solver/core/effort.h"
#include "planner/solver/core/local_search.h"
#include "planner/solver/core/problem.h"
#include "planner/solver/lagrangian/lagrangian_solver.h"

namespace dtplan::solver {
namespace {

/// The multipliers on `time_steps`, adding up to `total`, at which the lightest of the profiles is heaviest.
Multipliers hardest_multipliers(const std::vector<std::vector<double>>& profiles,
                                const std::vector<int>& time_steps, double total) {
  const double unit = std::max(std::ranges::max(profiles.back()), 1.0);
  std::vector<std::vector<double>> rows;
  for (const std::vector<double>& profile : profiles) {
    std::vector<double>& row = rows.emplace_back(1, 1.0);
    for (const int time_step : time_steps) row.push_back(-profile[time_step] / unit);
    row.push_back(0);
  }
  rows.emplace_back(time_steps.size() + 2, 1.0).front() = 0;
  const std::vector<double> shares = maximize_first(std::move(rows)).values;
  Multipliers multipliers;
  for (size_t m = 0; m < time_steps.size(); ++m) {
    if (shares[m + 1] > 0) multipliers.add(time_steps[m], shares[m + 1] * total);
  }
  return multipliers;
}

Choice lightest_by_multipliers(const Problem& problem, const Effort& effort) {
  // Each round adds at most one time step, and is a whole Lagrangian solve.
  constexpr int kRounds = 8;
  // The multiplier is so high that time only breaks ties.
  Choice best(problem.node_count());
  const double multiplier = 1e6 * std::max(problem.cost(best), 1.0) / std::max(problem.peak(best), 1.0);
  LagrangianSolver solver(problem, effort);
  Multipliers multipliers;
  std::vector<std::vector<double>> profiles;
  std::vector<int> time_steps;
  double least_peak = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    // The floor keeps buffers small at the time steps that have no multiplier yet.
    const double floor = round == 0 ? multiplier : multiplier / 256;
    Choice choice =
        solver.solve(multipliers.of_usages(problem, floor), LagrangianSolver::Depth::quick).choice;
    const std::vector<double>& profile = profiles.emplace_back(problem.profile(choice));
    const int time_step = static_cast<int>(std::ranges::max_element(profile) - profile.begin());
    if (std::ranges::count(time_steps, time_step) == 0) time_steps.push_back(time_step);
    if (profile[time_step] < least_peak) {
      least_peak = profile[time_step];
      best = std::move(choice);
    }
    const Multipliers next = hardest_multipliers(profiles, time_steps, multiplier);
    if ((next.time_steps == multipliers.time_steps && next.per_byte == multipliers.per_byte) ||
        effort.is_out_of_time())
      break;
    multipliers = next;
  }
  return best;
}

/// Bisects on the limit, asking branch and bound only whether anything fits.
Choice lighten_exactly(Problem problem, Choice best, const Effort& effort) {
  // About a tenth of a second, in the units of Goal::work.
  constexpr double kBudget = 1e8;
  problem.costs.clear();
  problem.constant = 0;
  double work = 0;
  for (double too_low = -1, peak = problem.peak(best); peak - too_low > 1 && work < kBudget;) {
    // The first question often settles it.
    const double limit = work == 0 ? peak - 1 : std::floor((too_low + peak) / 2);
    Finding finding = search_part(problem, problem.all_states(), {}, kBudget - work, {limit, 1, 0, effort});
    work += 1 + finding.work;
    if (!finding.choice && !finding.is_complete) break;
    if (finding.choice) best = std::move(*finding.choice);
    (finding.choice ? peak : too_low) = finding.choice ? problem.peak(best) : limit;
  }
  return best;
}

/// The choice with the lowest peak that the search can find. It does not depend on any limit, so a limit of
/// that peak is sure to be met.
Choice least_memory_choice(const Problem& problem, const Effort& effort) {
  Choice best = lightest_by_multipliers(problem, effort);
  return problem.is_small() ? lighten_exactly(problem, std::move(best), effort) : best;
}

using Depth = LagrangianSolver::Depth;
using Trial = CuttingPlanes::Trial;

class Search {
 public:
  Search(const Problem& problem, const SolveOptions& options)
      : problem_(problem),
        options_(options),
        limit_(options.memory_limit),
        solver_(problem, options.effort),
        search_(problem, limit_, {}) {}

  Solution run() {
    try_multipliers({}, limit_ == kUnlimited ? Depth::thorough : Depth::quick);
    if (best_.fits && limit_ != kUnlimited && !is_settled()) try_multipliers({}, Depth::thorough);
    if (!is_settled() && search_.trials().back().peak > limit_) search_multipliers();
    if (!best_.fits && !is_cut_off()) try_least_memory();
    if (best_.fits && !is_settled() && search_.trials().size() > mixed_trials_) mix_choices();

    if (!best_.fits && !is_cut_off()) best_ = *smallest_;
    best_.lower_bound = std::min(best_.lower_bound, best_.cost);
    best_.bound_lines = std::move(bound_lines_);
    return best_;
  }

 private:
  /// Gaps below this share of the cost are not worth more work.
  static constexpr double kGap = 1e-4;

  bool is_cut_off() const { return best_.lower_bound >= options_.cutoff; }
  bool is_within(double gap) const {
    return best_.fits && best_.cost - best_.lower_bound <= gap * std::abs(best_.cost);
  }
  bool is_settled() const { return is_within(kGap) || is_cut_off() || options_.effort.is_out_of_time(); }

  void consider(const Choice& choice, double cost, double peak) {
    if (peak <= limit_ && cost < best_.cost)
      best_ = {choice, cost, peak, best_.lower_bound, true, best_.multipliers};
    if (options_.on_progress) options_.on_progress(best_);
  }
  void consider(const Choice& choice) { consider(choice, problem_.cost(choice), problem_.peak(choice)); }

  void try_multipliers(const Multipliers& multipliers, Depth depth) {
    LagrangianSolver::Answer answer = solver_.solve(multipliers.of_usages(problem_), depth);
    const double refund = multipliers.refund(problem_, limit_);
    const double bound = answer.bound - refund - 1e-12 * (std::abs(answer.bound) + refund);
    bound_lines_.push_back(
        {multipliers.total() == 0 ? bound : bound + multipliers.total() * limit_, multipliers.total()});
    if (bound > best_.lower_bound) best_.multipliers = multipliers;
    best_.lower_bound = std::max(best_.lower_bound, std::ceil(bound - 0.25));
    const Trial& trial = search_.add(std::move(answer.choice));
    consider(trial.choice, trial.cost, trial.peak);
    logging::debug("{} multipliers adding to {:.4g}: cost {:.6g}, peak {:.6g}, dual {:.6g}, bound {:.6g}",
                   multipliers.time_steps.size(), multipliers.total(), trial.cost, trial.peak,
                   answer.energy - refund, bound);
  }

  void search_multipliers() {
    // A guard against the slow tail of cutting planes, which normally stop by themselves.
    constexpr int kMaxRounds = 24;
    // With no choice that fits by then, check that one exists: if not, the multipliers would rise for ever.
    constexpr int kRoundsBeforeFitCheck = 5;
    for (int round = 0; round < kMaxRounds && !is_settled(); ++round) {
      if (round == kRoundsBeforeFitCheck && !best_.fits && !try_least_memory()) return;
      const std::optional<Multipliers> next = search_.next(kGap * std::abs(search_.best_value()));
      if (!next) break;
      try_multipliers(*next, Depth::quick);
    }
    if (is_settled()) return;
    // The thorough solve mostly raises the bound, and costs as much as all the quick ones.
    if (best_.fits && options_.goal.gap > 0) mix_choices();
    if (!problem_.is_small() && is_within(options_.goal.gap / 2)) {
      best_.multipliers = search_.best_multipliers();
    } else {
      try_multipliers(search_.best_multipliers(), Depth::thorough);
    }
  }

  bool try_least_memory() {
    if (!smallest_) {
      const Trial& trial = search_.add(least_memory_choice(problem_, options_.effort));
      consider(trial.choice, trial.cost, trial.peak);
      smallest_ = {trial.choice, trial.cost, trial.peak, best_.lower_bound, false};
    }
    return best_.fits;
  }

  void mix_choices() {
    const LocalSearch search(problem_, limit_);
    mixed_trials_ = search_.trials().size();
    std::vector<const Trial*> tried;
    for (const Trial& trial : search_.trials()) tried.push_back(&trial);
    std::ranges::stable_sort(tried, {}, &Trial::peak);
    // From the tightest choice up, so that each donor's cheapest bytes are taken before the next one's.
    Choice rising = best_.choice;
    for (const Trial* donor : tried) {
      if (donor->cost < best_.cost) rising = search.recombine(rising, donor->choice);
    }
    consider(search.polish(std::move(rising)));
    // Then the last choices that fit against the tightest that does not, between which the best one usually
    // lies.
    const auto over = std::ranges::upper_bound(tried, limit_, {}, &Trial::peak);
    for (auto base = tried.begin(); base != over && over != tried.end() && !is_settled(); ++base) {
      if (over - base <= 2) consider(search.polish(search.recombine((*base)->choice, (*over)->choice)));
    }
    logging::debug("mixed: cost {:.6g}, peak {:.6g}", best_.cost, best_.peak);
  }

  const Problem& problem_;
  const SolveOptions& options_;
  double limit_;
  LagrangianSolver solver_;
  CuttingPlanes search_;
  Solution best_;
  std::optional<Solution> smallest_;
  std::vector<Solution::BoundLine> bound_lines_;
  size_t mixed_trials_ = 0;
};

}  // namespace

Solution search_layers(const Problem& problem, const SolveOptions& options) {
  return Search(problem, options).run();
}

}  // namespace dtplan::solver
