#pragma once

#include <optional>
#include <vector>

#include "planner/solver/core/multipliers.h"

namespace dtplan::solver {

/// Looks for the prices that give the best bound. Each choice seen so far caps the bound that any prices can
/// give, and a small linear program picks the prices that look best in that light, in a box around the best
/// so far. Only moments at which some choice overflowed are priced.
class PriceSearch {
 public:
  struct Trial {
    Choice choice;
    double cost, peak;
    std::vector<double> profile;
    double weight = 0;  ///< Its share in the cheapest mixture of the trials that fits.
  };

  /// `problem` must outlive this. `start` is where the first trial was found.
  PriceSearch(const Problem& problem, double limit, const Prices& start);

  /// Records the choice found at the last prices.
  const Trial& add(Choice choice);
  /// Nothing if no prices can gain more than `tolerance`.
  std::optional<Prices> next(double tolerance);

  /// What the last next() hoped to gain.
  double promise() const { return promise_; }
  Prices best_prices() const { return prices_at(&Coordinate::centre); }
  /// The cap on the bound at best_prices().
  double best_value() const { return cheapest_at(&Coordinate::centre).second; }
  /// The trial that is cheapest at the last prices.
  const Trial& cheapest() const { return trials_[cheapest_at(&Coordinate::last).first]; }
  const std::vector<Trial>& trials() const { return trials_; }

 private:
  struct Coordinate {
    int moment;
    double centre, radius, last;
    bool is_at_edge = false;
  };
  Prices prices_at(double Coordinate::*point) const;
  std::pair<int, double> cheapest_at(double Coordinate::*point) const;
  double value_at(const Trial& trial, double Coordinate::*point) const;
  void watch_overflows(const Trial& trial);

  const Problem& problem_;
  double limit_;
  std::vector<Coordinate> coordinates_;
  std::vector<Trial> trials_;
  double promise_ = 0;
};

}  // namespace dtplan::solver
