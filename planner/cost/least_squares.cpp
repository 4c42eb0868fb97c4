#include "planner/cost/least_squares.h"

#include <algorithm>
#include <numeric>

#include "planner/base/arithmetic.h"

namespace dtplan {
namespace {

using Vector = std::vector<double>;
using Matrix = std::vector<Vector>;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix. The last column is the
/// right-hand side.
Vector solve(Matrix system) {
  const int size = count(system);
  for (int pivot = 0; pivot < size; ++pivot) {
    for (int row = 0; row < size; ++row) {
      const double factor = row == pivot ? 0 : system[row][pivot] / system[pivot][pivot];
      for (int column = pivot; column <= size; ++column)
        system[row][column] -= factor * system[pivot][column];
    }
  }
  Vector solution(size);
  for (int row = 0; row < size; ++row) solution[row] = system[row][size] / system[row][row];
  return solution;
}

Matrix normal_equations(const Residuals& residuals, const std::vector<int>& free, const Vector& point,
                        const Vector& here) {
  constexpr double kNudge = 1e-5;
  Matrix slopes;
  for (const int index : free) {
    Vector nudged = point;
    nudged[index] += kNudge;
    Vector& slope = slopes.emplace_back(residuals(nudged));
    for (int row = 0; row < count(slope); ++row) slope[row] = (slope[row] - here[row]) / kNudge;
  }
  Matrix system(free.size());
  for (int row = 0; row < count(free); ++row) {
    for (const Vector& slope : slopes) system[row].push_back(dot(slopes[row], slope));
    system[row].push_back(-dot(slopes[row], here));
  }
  return system;
}

}  // namespace

double minimise_squares(const Residuals& residuals, const std::vector<int>& free, Vector& point) {
  constexpr int kRounds = 40;
  constexpr double kMaxDamping = 1e6;
  constexpr double kMinGain = 1e-5;
  Vector here = residuals(point);
  double damping = 1e-2;
  for (int round = 0; round < kRounds && damping < kMaxDamping; ++round) {
    const Matrix system = normal_equations(residuals, free, point, here);
    const double before = dot(here, here);
    while (damping < kMaxDamping) {
      Matrix damped = system;
      for (int row = 0; row < count(free); ++row) damped[row][row] += damping;
      const Vector step = solve(std::move(damped));
      Vector trial = point;
      for (int row = 0; row < count(free); ++row) trial[free[row]] += std::clamp(step[row], -1.0, 1.0);
      if (Vector there = residuals(trial); dot(there, there) < before) {
        point = std::move(trial);
        here = std::move(there);
        damping /= 4;
        break;
      }
      damping *= 4;
    }
    if (dot(here, here) > before * (1 - kMinGain)) break;
  }
  return dot(here, here);
}

}  // namespace dtplan
