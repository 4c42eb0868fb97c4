#include "planner/solver/core/multipliers.h"

#include <numeric>

namespace dtplan::solver {

double Multipliers::total() const { return std::accumulate(per_byte.begin(), per_byte.end(), 0.0); }

void Multipliers::add(int time_step, double multiplier) {
  const auto found = std::ranges::find(time_steps, time_step);
  if (found != time_steps.end()) {
    per_byte[found - time_steps.begin()] += multiplier;
  } else {
    time_steps.push_back(time_step);
    per_byte.push_back(multiplier);
  }
}

std::vector<double> Multipliers::of_usages(const Problem& problem, double floor) const {
  std::vector<double> before(problem.time_steps + 1);
  for (size_t m = 0; m < time_steps.size(); ++m) before[time_steps[m] + 1] += per_byte[m];
  std::partial_sum(before.begin(), before.end(), before.begin());
  std::vector<double> multipliers;
  multipliers.reserve(problem.usages.size());
  for (const Usage& usage : problem.usages)
    multipliers.push_back(floor + (before[usage.end] - before[usage.begin]));
  return multipliers;
}

double Multipliers::refund(const Problem& problem, double limit) const {
  double worth = 0;
  for (size_t m = 0; m < time_steps.size(); ++m)
    worth += per_byte[m] * (problem.reserved.empty() ? limit : limit - problem.reserved[time_steps[m]]);
  return worth;
}

Multipliers Multipliers::to_original(const Problem& problem) const {
  Multipliers result = *this;
  if (problem.original_time_steps.empty()) return result;
  for (int& time_step : result.time_steps) time_step = problem.original_time_steps[time_step];
  return result;
}

Multipliers Multipliers::from_original(const Problem& problem) const {
  const std::vector<int>& kept = problem.original_time_steps;
  Multipliers result;
  for (size_t m = 0; m < time_steps.size() && !problem.usages.empty(); ++m) {
    auto nearest = std::lower_bound(kept.begin(), kept.end() - 1, time_steps[m]);
    if (nearest != kept.begin() && time_steps[m] - nearest[-1] < *nearest - time_steps[m]) --nearest;
    result.add(static_cast<int>(nearest - kept.begin()), per_byte[m]);
  }
  return result;
}

std::vector<int> overflows(const std::vector<double>& profile, double limit) {
  std::vector<int> peaks;
  for (int time_step = 0; time_step < count(profile); ++time_step) {
    if (profile[time_step] <= limit) continue;
    if (time_step == 0 || profile[time_step - 1] <= limit) peaks.push_back(time_step);
    if (profile[time_step] > profile[peaks.back()]) peaks.back() = time_step;
  }
  std::ranges::stable_sort(peaks, {}, [&](int time_step) { return -profile[time_step]; });
  return peaks;
}

}  // namespace dtplan::solver
