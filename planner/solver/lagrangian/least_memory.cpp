#include "planner/solver/lagrangian/least_memory.h"

#include <cmath>

#include "planner/solver/branch_and_bound/part_search.h"
#include "planner/solver/core/simplex.h"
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
  constexpr int kRounds = 8;
  // Memory is priced so far above time that time only breaks ties.
  Choice best(problem.node_count());
  const double multiplier = 1e6 * std::max(problem.cost(best), 1.0) / std::max(problem.peak(best), 1.0);
  LagrangianSolver solver(problem, effort);
  Multipliers multipliers;
  std::vector<std::vector<double>> profiles;
  std::vector<int> time_steps;
  double least_peak = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    // The floor keeps buffers small at the time steps that are not priced yet.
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

}  // namespace

Choice least_memory_choice(const Problem& problem, const Effort& effort) {
  Choice best = lightest_by_multipliers(problem, effort);
  return problem.is_small() ? lighten_exactly(problem, std::move(best), effort) : best;
}

}  // namespace dtplan::solver
