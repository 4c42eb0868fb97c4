#include "planner/search/column_generation/price_edits.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <tuple>

#include "planner/base/arithmetic.h"

namespace dtplan::lazy {
namespace {

using solver::Prices;

/// Moves one price onto another moment: the least price over the shortest way.
void merge_one_moment(Prices& prices) {
  std::tuple<double, int, int> best = {std::numeric_limits<double>::infinity(), 0, 0};
  for (int from = 0; from < count(prices.moments); ++from) {
    for (int to = 0; to < count(prices.moments); ++to) {
      const double shift = prices.per_byte[from] * std::abs(prices.moments[from] - prices.moments[to]);
      if (from != to) best = std::min(best, {shift, from, to});
    }
  }
  const auto [shift, from, to] = best;
  prices.per_byte[to] += prices.per_byte[from];
  prices.per_byte.erase(prices.per_byte.begin() + from);
  prices.moments.erase(prices.moments.begin() + from);
}

}  // namespace

Prices scaled(Prices prices, double factor) {
  for (double& price : prices.per_byte) price *= factor;
  return prices;
}

Prices merged(Prices prices, int most_moments) {
  constexpr double kNegligibleShare = 2e-3;
  const double least = kNegligibleShare * prices.total();
  while (count(prices.moments) > most_moments ||
         (prices.moments.size() > 1 && std::ranges::min(prices.per_byte) < least))
    merge_one_moment(prices);
  return prices;
}

}  // namespace dtplan::lazy
