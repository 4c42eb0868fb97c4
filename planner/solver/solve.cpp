#include "planner/solver/solve.h"

#include <spdlog/spdlog.h>

#include <cmath>

#include "planner/solver/branch_and_bound.h"
#include "planner/solver/least_memory.h"
#include "planner/solver/local_search.h"
#include "planner/solver/price_model.h"
#include "planner/solver/priced_solver.h"

namespace dtplan::solver {
namespace {

using Depth = PricedSolver::Depth;

/// Lagrangian relaxation of the memory limit: look for the prices at which the cheapest choice just fits.
class Search {
 public:
  Search(const Problem& problem, const SolveOptions& options)
      : problem_(problem),
        options_(options),
        limit_(options.memory_limit),
        solver_(problem, options.effort),
        model_(limit_) {
    best_.lower_bound = -kUnlimited;
  }

  Solution run() {
    try_prices({}, limit_ == kUnlimited ? Depth::thorough : Depth::quick);
    if (best_.fits && limit_ != kUnlimited && !is_settled()) try_prices({}, Depth::thorough);
    if (!is_settled() && tried_.back().peak > limit_) search_prices();
    if (!best_.fits && !is_cut_off()) try_least_memory();
    if (best_.fits && !is_settled()) mix_choices();
    if (!is_cut_off() && best_.cost - best_.lower_bound >= 1) search_exhaustively();

    if (!best_.fits && !is_cut_off()) return *smallest_;
    best_.lower_bound = std::min(best_.lower_bound, best_.cost);
    return best_;
  }

 private:
  /// Gaps below this share of the cost are not worth more work.
  static constexpr double kGap = 1e-4;

  struct Trial {
    Choice choice;
    double cost, peak;
  };

  bool is_cut_off() const { return best_.lower_bound >= options_.cutoff; }
  bool is_settled() const {
    const bool is_close = best_.fits && best_.cost - best_.lower_bound <= kGap * std::abs(best_.cost);
    return is_close || is_cut_off() || options_.effort.is_out_of_time();
  }

  Trial consider(Choice choice) {
    std::vector<double> profile = problem_.profile(choice);
    Trial trial{{}, problem_.cost(choice), std::ranges::max(profile)};
    trial.choice = std::move(choice);
    model_.add(trial.cost, std::move(profile));
    if (trial.peak <= limit_ && trial.cost < best_.cost)
      best_ = {trial.choice, trial.cost, trial.peak, best_.lower_bound, true, best_.prices};
    if (options_.on_progress) options_.on_progress(best_);
    return trial;
  }

  /// Returns the Lagrangian's value at the choice found, which the bound at these prices cannot pass.
  double try_prices(const Prices& prices, Depth depth) {
    PricedSolver::Answer answer = solver_.solve(prices.of_usages(problem_), depth);
    const double refund = prices.moments.empty() ? 0 : prices.total() * limit_;
    if (answer.bound - refund > best_.lower_bound) best_.prices = prices;
    best_.lower_bound = std::max(best_.lower_bound, answer.bound - refund);
    tried_.push_back(consider(std::move(answer.choice)));
    spdlog::debug("{} prices adding to {:.4g}: cost {:.6g}, peak {:.6g}, dual {:.6g}, bound {:.6g}",
                  prices.moments.size(), prices.total(), tried_.back().cost, tried_.back().peak,
                  answer.energy - refund, answer.bound - refund);
    return answer.energy - refund;
  }

  void search_prices() {
    constexpr int kMostRounds = 24;
    constexpr int kRoundsBeforeDoubt = 5;
    // At first, all the memory in use is worth a fraction of the cost.
    double cap = std::max(tried_[0].cost, 1.0) / std::max(tried_[0].peak, 1.0) / 4;
    double best_dual = tried_[0].cost;
    Prices best_prices;
    for (int round = 0; round < kMostRounds && !is_settled(); ++round) {
      if (round == kRoundsBeforeDoubt && !best_.fits && !try_least_memory()) return;
      const PriceModel::Proposal proposal = model_.propose(cap);
      const bool is_capped = proposal.prices.total() > 0.999 * cap;
      if (!is_capped && proposal.best_possible_bound - best_dual <= kGap * std::abs(best_dual)) break;
      if (is_capped) cap *= 4;
      if (const double dual = try_prices(proposal.prices, Depth::quick); dual > best_dual) {
        best_dual = dual;
        best_prices = proposal.prices;
      }
    }
    if (!is_settled()) try_prices(best_prices, Depth::thorough);
  }

  bool try_least_memory() {
    if (!smallest_) {
      const Trial trial = tried_.emplace_back(consider(least_memory_choice(problem_, options_.effort)));
      smallest_ = {trial.choice, trial.cost, trial.peak, best_.lower_bound, false};
    }
    return best_.fits;
  }

  void mix_choices() {
    const LocalSearch search(problem_, limit_);
    std::ranges::stable_sort(tried_, {}, &Trial::peak);
    // From the tightest choice up, so that each donor's cheapest bytes are taken before the next one's.
    Choice rising = best_.choice;
    for (const Trial& donor : tried_) {
      if (donor.cost < best_.cost) rising = search.recombine(rising, donor.choice);
    }
    consider(search.polish(std::move(rising)));
    // Then the last choices that fit against the tightest that does not, between which the best one usually
    // lies.
    const auto over = std::ranges::upper_bound(tried_, limit_, {}, &Trial::peak);
    for (auto base = tried_.begin(); base != over && over != tried_.end() && !is_settled(); ++base) {
      if (over - base <= 2) consider(search.polish(search.recombine(base->choice, over->choice)));
    }
    spdlog::debug("mixed: cost {:.6g}, peak {:.6g}", best_.cost, best_.peak);
  }

  void search_exhaustively() {
    if (options_.effort.is_out_of_time()) return;
    ExhaustiveResult result = branch_and_bound(problem_, limit_, best_.cost);
    if (result.choice) consider(std::move(*result.choice));
    if (result.is_complete && best_.fits) best_.lower_bound = best_.cost;
  }

  const Problem& problem_;
  const SolveOptions& options_;
  double limit_;
  PricedSolver solver_;
  PriceModel model_;
  std::vector<Trial> tried_;
  Solution best_;
  std::optional<Solution> smallest_;
};

}  // namespace

Solution solve(const Problem& problem, const SolveOptions& options) { return Search(problem, options).run(); }

}  // namespace dtplan::solver
