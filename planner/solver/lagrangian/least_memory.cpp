#include "planner/solver/lagrangian/least_memory.h"

#include <cmath>

#include "planner/solver/branch_and_bound/part_search.h"
#include "planner/solver/core/simplex.h"
#include "planner/solver/lagrangian/lagrangian_solver.h"

namespace dtplan::solver {
namespace {

/// The prices on `moments`, adding up to `total`, at which the lightest of the profiles is heaviest.
Prices hardest_prices(const std::vector<std::vector<double>>& profiles, const std::vector<int>& moments,
                      double total) {
  const double unit = std::max(std::ranges::max(profiles.back()), 1.0);
  std::vector<std::vector<double>> rows;
  for (const std::vector<double>& profile : profiles) {
    std::vector<double>& row = rows.emplace_back(1, 1.0);
    for (const int moment : moments) row.push_back(-profile[moment] / unit);
    row.push_back(0);
  }
  rows.emplace_back(moments.size() + 2, 1.0).front() = 0;
  const std::vector<double> shares = maximize_first(std::move(rows)).values;
  Prices prices;
  for (size_t m = 0; m < moments.size(); ++m) {
    if (shares[m + 1] > 0) prices.add(moments[m], shares[m + 1] * total);
  }
  return prices;
}

Choice lightest_by_prices(const Problem& problem, const Effort& effort) {
  constexpr int kRounds = 8;
  // Memory is priced so far above time that time only breaks ties.
  Choice best(problem.node_count());
  const double price = 1e6 * std::max(problem.cost(best), 1.0) / std::max(problem.peak(best), 1.0);
  PricedSolver solver(problem, effort);
  Prices prices;
  std::vector<std::vector<double>> profiles;
  std::vector<int> moments;
  double least_peak = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    // The floor keeps buffers small at the moments that are not priced yet.
    const double floor = round == 0 ? price : price / 256;
    Choice choice = solver.solve(prices.of_usages(problem, floor), PricedSolver::Depth::quick).choice;
    const std::vector<double>& profile = profiles.emplace_back(problem.profile(choice));
    const int moment = static_cast<int>(std::ranges::max_element(profile) - profile.begin());
    if (std::ranges::count(moments, moment) == 0) moments.push_back(moment);
    if (profile[moment] < least_peak) {
      least_peak = profile[moment];
      best = std::move(choice);
    }
    const Prices next = hardest_prices(profiles, moments, price);
    if ((next.moments == prices.moments && next.per_byte == prices.per_byte) || effort.is_out_of_time())
      break;
    prices = next;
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
  Choice best = lightest_by_prices(problem, effort);
  return problem.is_small() ? lighten_exactly(problem, std::move(best), effort) : best;
}

}  // namespace dtplan::solver
