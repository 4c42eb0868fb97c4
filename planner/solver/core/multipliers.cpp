#include "planner/solver/core/multipliers.h"

#include <numeric>

namespace dtplan::solver {

double Prices::total() const { return std::accumulate(per_byte.begin(), per_byte.end(), 0.0); }

void Prices::add(int moment, double price) {
  const auto found = std::ranges::find(moments, moment);
  if (found != moments.end()) {
    per_byte[found - moments.begin()] += price;
  } else {
    moments.push_back(moment);
    per_byte.push_back(price);
  }
}

std::vector<double> Prices::of_usages(const Problem& problem, double floor) const {
  std::vector<double> before(problem.moments + 1);
  for (size_t m = 0; m < moments.size(); ++m) before[moments[m] + 1] += per_byte[m];
  std::partial_sum(before.begin(), before.end(), before.begin());
  std::vector<double> prices;
  prices.reserve(problem.usages.size());
  for (const Usage& usage : problem.usages)
    prices.push_back(floor + (before[usage.end] - before[usage.begin]));
  return prices;
}

double Prices::refund(const Problem& problem, double limit) const {
  double worth = 0;
  for (size_t m = 0; m < moments.size(); ++m)
    worth += per_byte[m] * (problem.reserved.empty() ? limit : limit - problem.reserved[moments[m]]);
  return worth;
}

Prices Prices::to_original(const Problem& problem) const {
  Prices result = *this;
  if (problem.original_moments.empty()) return result;
  for (int& moment : result.moments) moment = problem.original_moments[moment];
  return result;
}

Prices Prices::from_original(const Problem& problem) const {
  const std::vector<int>& kept = problem.original_moments;
  Prices result;
  for (size_t m = 0; m < moments.size() && !problem.usages.empty(); ++m) {
    auto nearest = std::lower_bound(kept.begin(), kept.end() - 1, moments[m]);
    if (nearest != kept.begin() && moments[m] - nearest[-1] < *nearest - moments[m]) --nearest;
    result.add(static_cast<int>(nearest - kept.begin()), per_byte[m]);
  }
  return result;
}

std::vector<int> overflows(const std::vector<double>& profile, double limit) {
  std::vector<int> peaks;
  for (int moment = 0; moment < count(profile); ++moment) {
    if (profile[moment] <= limit) continue;
    if (moment == 0 || profile[moment - 1] <= limit) peaks.push_back(moment);
    if (profile[moment] > profile[peaks.back()]) peaks.back() = moment;
  }
  std::ranges::stable_sort(peaks, {}, [&](int moment) { return -profile[moment]; });
  return peaks;
}

}  // namespace dtplan::solver
