#include "planner/search/column_generation/price_edits.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <tuple>

#include "planner/base/arithmetic.h"

namespace dtplan::lazy {
namespace {

using solver::Multipliers;

/// Moves one price onto another time step: the least price over the shortest way.
void merge_one_time_step(Multipliers& multipliers) {
  std::tuple<double, int, int> best = {std::numeric_limits<double>::infinity(), 0, 0};
  for (int from = 0; from < count(multipliers.time_steps); ++from) {
    for (int to = 0; to < count(multipliers.time_steps); ++to) {
      const double shift =
          multipliers.per_byte[from] * std::abs(multipliers.time_steps[from] - multipliers.time_steps[to]);
      if (from != to) best = std::min(best, {shift, from, to});
    }
  }
  const auto [shift, from, to] = best;
  multipliers.per_byte[to] += multipliers.per_byte[from];
  multipliers.per_byte.erase(multipliers.per_byte.begin() + from);
  multipliers.time_steps.erase(multipliers.time_steps.begin() + from);
}

}  // namespace

Multipliers scaled(Multipliers multipliers, double factor) {
  for (double& price : multipliers.per_byte) price *= factor;
  return multipliers;
}

Multipliers merged(Multipliers multipliers, int max_time_steps) {
  constexpr double kNegligibleShare = 2e-3;
  const double least = kNegligibleShare * multipliers.total();
  while (count(multipliers.time_steps) > max_time_steps ||
         (multipliers.time_steps.size() > 1 && std::ranges::min(multipliers.per_byte) < least))
    merge_one_time_step(multipliers);
  return multipliers;
}

}  // namespace dtplan::lazy
