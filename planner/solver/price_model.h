#pragma once

#include <vector>

#include "planner/solver/problem.h"

namespace dtplan::solver {

/// What a byte costs at some moments.
struct Prices {
  std::vector<int> moments;
  std::vector<double> per_byte;

  double total() const;
  /// For each of the problem's usages: the prices of the moments that it spans, plus `floor`.
  std::vector<double> of_usages(const Problem& problem, double floor = 0) const;
};

/// A cutting-plane model of the Lagrangian dual. Each choice seen so far caps the bound that any prices can
/// give. Only moments at which some choice peaked are priced, which in a training step are few.
class PriceModel {
 public:
  explicit PriceModel(double limit) : limit_(limit) {}

  void add(double cost, std::vector<double> profile);

  struct Proposal {
    Prices prices;
    double best_possible_bound;
  };
  /// The prices, adding up to at most `cap`, that look best in the light of those choices.
  Proposal propose(double cap) const;

 private:
  double limit_;
  std::vector<double> costs_;
  std::vector<std::vector<double>> profiles_;
  std::vector<int> moments_;
};

}  // namespace dtplan::solver
