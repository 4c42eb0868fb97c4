#include "planner/solver/lagrangian/layered_search.h"

#include <cmath>

#include "planner/base/log.h"
#include "planner/solver/core/cutting_planes.h"
#include "planner/solver/core/local_search.h"
#include "planner/solver/lagrangian/lagrangian_solver.h"
#include "planner/solver/lagrangian/least_memory.h"

namespace dtplan::solver {
namespace {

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

    if (!best_.fits && !is_cut_off()) return *smallest_;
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
    logging::debug("{} prices adding to {:.4g}: cost {:.6g}, peak {:.6g}, dual {:.6g}, bound {:.6g}",
                   multipliers.time_steps.size(), multipliers.total(), trial.cost, trial.peak,
                   answer.energy - refund, bound);
  }

  void search_multipliers() {
    constexpr int kMaxRounds = 24;
    constexpr int kRoundsBeforeDoubt = 5;
    for (int round = 0; round < kMaxRounds && !is_settled(); ++round) {
      if (round == kRoundsBeforeDoubt && !best_.fits && !try_least_memory()) return;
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
