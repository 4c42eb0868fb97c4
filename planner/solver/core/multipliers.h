#pragma once

#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// What a byte costs at some moments.
struct Prices {
  std::vector<int> moments;
  std::vector<double> per_byte;

  double total() const;
  void add(int moment, double price);
  /// For each of the problem's usages: the prices of the moments that it spans, plus `floor`.
  std::vector<double> of_usages(const Problem& problem, double floor = 0) const;
  /// What the memory that is free to use is worth. Priced costs less this are a bound on the true ones.
  double refund(const Problem& problem, double limit) const;

  /// The same prices by the original problem's moments, from those of a problem in normal form.
  Prices to_original(const Problem& problem) const;
  /// The reverse. A moment that the problem has dropped hands its price to the nearest.
  Prices from_original(const Problem& problem) const;
};

/// The highest moment of each stretch in which the profile is over the limit, highest first.
std::vector<int> overflows(const std::vector<double>& profile, double limit);

}  // namespace dtplan::solver
