#include "planner/solver/price_model.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace dtplan::solver {
namespace {

/// Maximises x[0] subject to x >= 0 and, for each row, row . x <= the row's last entry, which is not
/// negative. A dense simplex with Bland's rule; these programs have a few dozen rows.
std::vector<double> maximize_first(std::vector<std::vector<double>> rows) {
  constexpr double kEpsilon = 1e-11;
  constexpr int kMostPivots = 2000;
  const int constraints = count(rows);
  const int variables = count(rows[0]) - 1;
  std::vector<int> basic(constraints);
  std::vector<int> free(variables);
  std::iota(free.begin(), free.end(), 0);
  std::iota(basic.begin(), basic.end(), variables);
  rows.emplace_back(variables + 1).front() = -1;

  for (int pivots = 0; pivots < kMostPivots; ++pivots) {
    int column = -1;
    for (int j = 0; j < variables; ++j) {
      if (rows.back()[j] < -kEpsilon && (column < 0 || free[j] < free[column])) column = j;
    }
    if (column < 0) break;
    int row = -1;
    const auto slack = [&](int i) { return std::pair(rows[i].back() / rows[i][column], basic[i]); };
    for (int i = 0; i < constraints; ++i) {
      if (rows[i][column] > kEpsilon && (row < 0 || slack(i) < slack(row))) row = i;
    }
    if (row < 0) break;
    const double pivot = std::exchange(rows[row][column], 1);
    for (double& entry : rows[row]) entry /= pivot;
    for (int i = 0; i <= constraints; ++i) {
      if (i == row) continue;
      const double factor = std::exchange(rows[i][column], 0);
      for (int j = 0; j <= variables; ++j) rows[i][j] -= factor * rows[row][j];
    }
    std::swap(basic[row], free[column]);
  }
  std::vector<double> solution(variables);
  for (int i = 0; i < constraints; ++i) {
    if (basic[i] < variables) solution[basic[i]] = std::max(0.0, rows[i].back());
  }
  return solution;
}

}  // namespace

double Prices::total() const { return std::accumulate(per_byte.begin(), per_byte.end(), 0.0); }

std::vector<double> Prices::of_usages(const Problem& problem, double floor) const {
  std::vector<double> prices(problem.usages.size(), floor);
  for (size_t index = 0; index < prices.size(); ++index) {
    const Usage& usage = problem.usages[index];
    for (size_t m = 0; m < moments.size(); ++m) {
      if (usage.begin <= moments[m] && moments[m] < usage.end) prices[index] += per_byte[m];
    }
  }
  return prices;
}

void PriceModel::add(double cost, std::vector<double> profile) {
  const auto peak = std::ranges::max_element(profile);
  const int moment = static_cast<int>(peak - profile.begin());
  if (*peak > limit_ && std::ranges::count(moments_, moment) == 0) moments_.push_back(moment);
  costs_.push_back(cost);
  profiles_.push_back(std::move(profile));
}

PriceModel::Proposal PriceModel::propose(double cap) const {
  double byte_unit = 1;
  for (const int moment : moments_)
    byte_unit = std::max(byte_unit, std::abs(profiles_.back()[moment] - limit_));
  const double cost_unit = cap * byte_unit;
  const double least_cost = *std::ranges::min_element(costs_);
  // The variables are the bound's excess over `least_cost`, then each price's share of `cap`.
  std::vector<std::vector<double>> rows;
  for (size_t choice = 0; choice < costs_.size(); ++choice) {
    std::vector<double>& row = rows.emplace_back(1, 1.0);
    for (const int moment : moments_) row.push_back((limit_ - profiles_[choice][moment]) / byte_unit);
    row.push_back((costs_[choice] - least_cost) / cost_unit);
  }
  rows.emplace_back(moments_.size() + 2, 1.0).front() = 0;
  const std::vector<double> solution = maximize_first(std::move(rows));

  Proposal proposal{{}, least_cost + solution[0] * cost_unit};
  for (size_t m = 0; m < moments_.size(); ++m) {
    if (solution[m + 1] == 0) continue;
    proposal.prices.moments.push_back(moments_[m]);
    proposal.prices.per_byte.push_back(solution[m + 1] * cap);
  }
  return proposal;
}

}  // namespace dtplan::solver
