#include "planner/solver/core/cutting_planes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "planner/base/arithmetic.h"

namespace dtplan::solver {

CuttingPlanes::CuttingPlanes(const Problem& problem, double limit, const Multipliers& start)
    : problem_(problem), limit_(limit) {
  for (size_t m = 0; m < start.time_steps.size(); ++m) {
    // The first box spans half of each multiplier, plus a little of the total so that a small one can grow.
    const double multiplier = start.per_byte[m];
    coordinates_.push_back(
        {start.time_steps[m], multiplier, 0.5 * multiplier + 0.05 * start.total(), multiplier});
  }
}

Multipliers CuttingPlanes::multipliers_at(double Coordinate::*point) const {
  Multipliers multipliers;
  for (const Coordinate& coordinate : coordinates_) {
    if (coordinate.*point > 0) multipliers.add(coordinate.time_step, coordinate.*point);
  }
  return multipliers;
}

double CuttingPlanes::value_at(const Trial& trial, double Coordinate::*point) const {
  double value = trial.cost;
  for (const Coordinate& coordinate : coordinates_)
    value += coordinate.*point * (trial.profile[coordinate.time_step] - limit_);
  return value;
}

std::pair<int, double> CuttingPlanes::cheapest_at(double Coordinate::*point) const {
  std::pair best(0, value_at(trials_[0], point));
  for (int index = 1; index < count(trials_); ++index) {
    if (const double value = value_at(trials_[index], point); value <= best.second) best = {index, value};
  }
  return best;
}

void CuttingPlanes::watch_overflows(const Trial& trial) {
  // Each multiplier is a dimension of the search, and one at the worst overflows often cures the rest.
  constexpr int kMaxAtOnce = 8;
  const double total = best_multipliers().total();
  int added = 0;
  for (const int time_step : overflows(trial.profile, limit_)) {
    if (std::ranges::count(coordinates_, time_step, &Coordinate::time_step) > 0) continue;
    // With no multipliers to go by, the memory that depends on the choice is worth a fraction of the cost
    // that does.
    const double bytes =
        trial.profile[time_step] - (problem_.reserved.empty() ? 0 : problem_.reserved[time_step]);
    const double guess = std::max(trial.cost - problem_.constant, 1.0) / bytes / 4;
    coordinates_.push_back({time_step, 0, total > 0 ? 0.1 * total : guess, 0});
    if (++added == kMaxAtOnce) break;
  }
}

const CuttingPlanes::Trial& CuttingPlanes::add(Choice choice) {
  std::vector<double> profile = problem_.profile(choice);
  const double cost = problem_.cost(choice);
  const double peak = std::ranges::max(profile);
  trials_.push_back({std::move(choice), cost, peak, std::move(profile)});
  if (cheapest_at(&Coordinate::last).second > best_value()) {
    for (Coordinate& coordinate : coordinates_) {
      coordinate.centre = coordinate.last;
      if (coordinate.is_at_edge) coordinate.radius *= 3;
    }
  }
  watch_overflows(trials_.back());
  return trials_.back();
}

std::optional<Multipliers> CuttingPlanes::next(double tolerance) {
  // A guard only: each widening is fourfold, so these cover 14 orders of magnitude.
  constexpr int kMaxWidenings = 24;
  const double at_centre = best_value();
  for (int widening = 0; widening < kMaxWidenings; ++widening) {
    // The variables are the bound's excess over its value at the box's low corner, then each multiplier's
    // share of the box.
    std::vector<double> widths;
    double unit = 1e-9;
    for (Coordinate& coordinate : coordinates_) {
      coordinate.last = std::max(0.0, coordinate.centre - coordinate.radius);
      widths.push_back(coordinate.centre + coordinate.radius - coordinate.last);
      unit = std::max(unit, widths.back() * std::abs(trials_.back().profile[coordinate.time_step] - limit_));
    }
    const double at_corner = cheapest_at(&Coordinate::last).second;
    std::vector<std::vector<double>> rows;
    for (const Trial& trial : trials_) {
      std::vector<double>& row = rows.emplace_back(1, 1.0);
      for (size_t m = 0; m < widths.size(); ++m)
        row.push_back(widths[m] * (limit_ - trial.profile[coordinates_[m].time_step]) / unit);
      row.push_back((value_at(trial, &Coordinate::last) - at_corner) / unit);
    }
    for (size_t m = 0; m < widths.size(); ++m) {
      std::vector<double>& row = rows.emplace_back(widths.size() + 2);
      row[m + 1] = row.back() = 1;
    }
    const LinearSolution solution = maximize_first(std::move(rows));
    for (size_t index = 0; index < trials_.size(); ++index) trials_[index].weight = solution.duals[index];

    bool is_held_back = false;
    for (size_t m = 0; m < widths.size(); ++m) {
      Coordinate& coordinate = coordinates_[m];
      const double share = solution.values[m + 1];
      double over = 0;
      for (const Trial& trial : trials_)
        over += trial.weight * (trial.profile[coordinate.time_step] - limit_);
      coordinate.is_at_edge =
          std::abs(over) > 1e-7 * limit_ && (share > 0.999 || (share < 0.001 && coordinate.last > 0));
      coordinate.last += share * widths[m];
      is_held_back |= coordinate.is_at_edge;
    }
    promise_ = at_corner + solution.values[0] * unit - at_centre;
    if (promise_ > tolerance) {
      // With many multipliers, the program's answers swing from corner to corner. Half a step keeps some of
      // each.
      constexpr size_t kFewMultipliers = 3;
      for (Coordinate& coordinate : coordinates_) {
        if (coordinates_.size() > kFewMultipliers)
          coordinate.last = (coordinate.centre + coordinate.last) / 2;
      }
      return multipliers_at(&Coordinate::last);
    }
    if (!is_held_back) break;
    for (Coordinate& coordinate : coordinates_) coordinate.radius *= coordinate.is_at_edge ? 4 : 1;
  }
  for (Coordinate& coordinate : coordinates_)
    coordinate = {coordinate.time_step, coordinate.centre, coordinate.radius, coordinate.centre};
  return std::nullopt;
}

LinearSolution maximize_first(std::vector<std::vector<double>> rows) {
  // Entries are near 1, so anything smaller is rounding error. The cap on pivots is a guard against stalling.
  constexpr double kEpsilon = 1e-11;
  constexpr int kMaxPivots = 2000;
  const int constraints = count(rows);
  const int variables = count(rows[0]) - 1;
  std::vector<int> basic(constraints);
  std::vector<int> free = indices(variables);
  std::iota(basic.begin(), basic.end(), variables);
  rows.emplace_back(variables + 1).front() = -1;

  for (int pivots = 0; pivots < kMaxPivots; ++pivots) {
    int column = -1;
    for (int j = 0; j < variables; ++j) {
      if (rows.back()[j] >= -kEpsilon) continue;
      // The steepest column is the quicker rule, and Bland's cannot cycle.
      if (column < 0 ||
          (pivots < kMaxPivots / 4 ? rows.back()[j] < rows.back()[column] : free[j] < free[column]))
        column = j;
    }
    if (column < 0) break;
    int row = -1;
    const auto ratio = [&](int i) { return std::pair(rows[i].back() / rows[i][column], basic[i]); };
    for (int i = 0; i < constraints; ++i) {
      if (rows[i][column] > kEpsilon && (row < 0 || ratio(i) < ratio(row))) row = i;
    }
    if (row < 0) break;
    const double pivot = std::exchange(rows[row][column], 1);
    for (double& entry : rows[row]) entry /= pivot;
    for (int i = 0; i <= constraints; ++i) {
      if (i == row || rows[i][column] == 0) continue;
      const double factor = std::exchange(rows[i][column], 0);
      for (int j = 0; j <= variables; ++j) rows[i][j] -= factor * rows[row][j];
    }
    std::swap(basic[row], free[column]);
  }
  LinearSolution solution{std::vector<double>(variables), std::vector<double>(constraints)};
  for (int i = 0; i < constraints; ++i) {
    if (basic[i] < variables) solution.values[basic[i]] = std::max(0.0, rows[i].back());
  }
  for (int j = 0; j < variables; ++j) {
    if (free[j] >= variables) solution.duals[free[j] - variables] = std::max(0.0, rows.back()[j]);
  }
  return solution;
}

}  // namespace dtplan::solver
