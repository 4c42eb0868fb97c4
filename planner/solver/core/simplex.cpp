#include "planner/solver/core/simplex.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/base/arithmetic.h"

namespace dtplan::solver {

LinearSolution maximize_first(std::vector<std::vector<double>> rows) {
  constexpr double kEpsilon = 1e-11;
  constexpr int kMaxPivots = 2000;
  const int constraints = count(rows);
  const int variables = count(rows[0]) - 1;
  std::vector<int> basic(constraints);
  std::vector<int> free(variables);
  std::iota(free.begin(), free.end(), 0);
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
    const auto slack = [&](int i) { return std::pair(rows[i].back() / rows[i][column], basic[i]); };
    for (int i = 0; i < constraints; ++i) {
      if (rows[i][column] > kEpsilon && (row < 0 || slack(i) < slack(row))) row = i;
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
