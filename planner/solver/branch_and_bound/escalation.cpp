#include "planner/solver/branch_and_bound/escalation.h"

#include "planner/base/log.h"
#include "planner/solver/branch_and_bound/relaxation.h"

namespace dtplan::solver {

Finding escalate_multipliers(const Problem& problem, double limit, const Multipliers& start, uint64_t seed,
                             const Effort& effort) {
  constexpr int kMaxRounds = 48;
  constexpr double kPrecision = 0.15;
  Multipliers multipliers = start.from_original(problem);
  Relaxation relaxation(problem, limit, seed);
  double step = multipliers.total() > 0 ? 0.05 : 0.5;
  double first_multiplier = 0;
  for (int round = 0; round < kMaxRounds && !effort.is_out_of_time(); ++round, step *= 1.3) {
    relaxation.set_multipliers(multipliers);
    relaxation.descend(problem.prohibitive, kPrecision, effort);
    const std::vector<double> profile = problem.profile(relaxation.best());
    const std::vector<int> peaks = overflows(profile, limit);
    logging::debug("escalating: prices adding to {:.4g} leave {} overflows", multipliers.total(),
                   peaks.size());
    if (peaks.empty()) return {relaxation.best(), false, relaxation.work()};
    // With no multipliers to go by, the room at the worst overflow is worth all the cost that depends on the
    // choice.
    if (multipliers.total() == 0)
      first_multiplier = std::max(relaxation.bound() - problem.constant, 1.0) /
                         std::max(limit - problem.reserved[peaks[0]], 1.0);
    const double rise = step * std::max(multipliers.total(), first_multiplier);
    // The worst overflow gets as much as all the others together.
    for (int rank = 0; rank < count(peaks); ++rank)
      multipliers.add(peaks[rank], rank == 0 ? rise : rise / (count(peaks) - 1));
  }
  return {std::nullopt, false, relaxation.work()};
}

}  // namespace dtplan::solver
