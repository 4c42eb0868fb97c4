#pragma once

#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// What a byte costs at some time steps.
struct Multipliers {
  std::vector<int> time_steps;
  std::vector<double> per_byte;

  double total() const;
  void add(int time_step, double multiplier);
  /// For each of the problem's usages: the multipliers of the time steps that it spans, plus `floor`.
  std::vector<double> of_usages(const Problem& problem, double floor = 0) const;
  /// What the memory that is free to use is worth. Priced costs less this are a bound on the true ones.
  double refund(const Problem& problem, double limit) const;

  /// The same multipliers by the original problem's time steps, from those of a problem in normal form.
  Multipliers to_original(const Problem& problem) const;
  /// The reverse. A time step that the problem has dropped hands its price to the nearest.
  Multipliers from_original(const Problem& problem) const;
};

/// The highest time step of each stretch in which the profile is over the limit, highest first.
std::vector<int> overflows(const std::vector<double>& profile, double limit);

}  // namespace dtplan::solver
