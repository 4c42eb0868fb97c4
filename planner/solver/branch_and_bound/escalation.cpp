#include "planner/solver/branch_and_bound/escalation.h"

#include <spdlog/spdlog.h>

#include "planner/solver/branch_and_bound/relaxation.h"

namespace dtplan::solver {

Finding escalate_prices(const Problem& problem, double limit, const Prices& start, uint64_t seed,
                        const Effort& effort) {
  constexpr int kMostRounds = 48;
  constexpr double kPrecision = 0.15;
  Prices prices = start.from_original(problem);
  Relaxation relaxation(problem, limit, seed);
  double step = prices.total() > 0 ? 0.05 : 0.5;
  double first_price = 0;
  for (int round = 0; round < kMostRounds && !effort.is_out_of_time(); ++round, step *= 1.3) {
    relaxation.set_prices(prices);
    relaxation.descend(problem.prohibitive, kPrecision, effort);
    const std::vector<double> profile = problem.profile(relaxation.best());
    const std::vector<int> peaks = overflows(profile, limit);
    spdlog::debug("escalating: prices adding to {:.4g} leave {} overflows", prices.total(), peaks.size());
    if (peaks.empty()) return {relaxation.best(), false, relaxation.work()};
    // With no prices to go by, the room at the worst overflow is worth all the cost that depends on the
    // choice.
    if (prices.total() == 0)
      first_price = std::max(relaxation.bound() - problem.constant, 1.0) /
                    std::max(limit - problem.reserved[peaks[0]], 1.0);
    const double rise = step * std::max(prices.total(), first_price);
    // The worst overflow gets as much as all the others together.
    for (int rank = 0; rank < count(peaks); ++rank)
      prices.add(peaks[rank], rank == 0 ? rise : rise / (count(peaks) - 1));
  }
  return {std::nullopt, false, relaxation.work()};
}

}  // namespace dtplan::solver
