#include "planner/solver/least_memory.h"

#include <limits>

#include "planner/solver/branch_and_bound.h"
#include "planner/solver/price_model.h"
#include "planner/solver/priced_solver.h"

namespace dtplan::solver {

Choice least_memory_choice(const Problem& problem, const Effort& effort) {
  constexpr int kRounds = 8;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto peak_of = [&](const Choice& choice) { return std::ranges::max(problem.profile(choice)); };

  // Memory is priced so far above time that time only breaks ties.
  const Choice any(problem.node_count());
  const double price = 1e6 * std::max(problem.cost(any), 1.0) / std::max(peak_of(any), 1.0);
  PricedSolver solver(problem, effort);
  PriceModel model(0);
  Prices prices;
  Choice best;
  double least_peak = kInfinity;
  for (int round = 0; round < kRounds; ++round) {
    // The floor keeps buffers small at the moments that are not priced yet.
    const double floor = round == 0 ? price : price / 256;
    Choice choice = solver.solve(prices.of_usages(problem, floor), PricedSolver::Depth::quick).choice;
    model.add(0, problem.profile(choice));
    if (const double peak = peak_of(choice); peak < least_peak) {
      least_peak = peak;
      best = std::move(choice);
    }
    const PriceModel::Proposal proposal = model.propose(price);
    const bool repeats =
        proposal.prices.moments == prices.moments && proposal.prices.per_byte == prices.per_byte;
    if (repeats || effort.is_out_of_time()) break;
    prices = proposal.prices;
  }

  constexpr int kMostSearches = 64;
  for (int search = 0; search < kMostSearches && !effort.is_out_of_time(); ++search) {
    ExhaustiveResult smaller = branch_and_bound(problem, peak_of(best) - 0.5, kInfinity);
    if (smaller.choice) best = std::move(*smaller.choice);
    if (!smaller.choice || !smaller.is_complete) break;
  }
  return best;
}

}  // namespace dtplan::solver
