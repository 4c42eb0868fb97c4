#pragma once

#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// Lagrange multipliers of the memory limit, in cost per byte; a time step that is not listed has 0. For any
/// multipliers m >= 0 the Lagrangian dual
///
///     L(m) = min over x of cost(x) + sum over t of m[t] * (profile_t(x) - limit)
///
/// is a lower bound on the cost of every choice that fits.
struct Multipliers {
  std::vector<int> time_steps;
  std::vector<double> per_byte;

  double total() const;
  void add(int time_step, double multiplier);
  /// For each of the problem's usages: the multipliers of the time steps that it spans, plus `floor`.
  std::vector<double> of_usages(const Problem& problem, double floor = 0) const;
  /// The constant term of the Lagrangian: sum over t of m[t] * (limit - reserved[t]). The least relaxed cost
  /// (costs plus multipliers times usages), less this, is L(m).
  double refund(const Problem& problem, double limit) const;

  /// The same multipliers by the original problem's time steps, from those of a problem in normal form.
  Multipliers to_original(const Problem& problem) const;
  /// The reverse. A time step that the problem has dropped hands its multiplier to the nearest.
  Multipliers from_original(const Problem& problem) const;
};

/// The highest time step of each stretch in which the profile is over the limit, highest first.
std::vector<int> overflows(const std::vector<double>& profile, double limit);

}  // namespace dtplan::solver
