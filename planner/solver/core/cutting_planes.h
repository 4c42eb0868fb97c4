#pragma once

#include <optional>
#include <vector>

#include "planner/solver/core/multipliers.h"

namespace dtplan::solver {

/// Looks for the multipliers that give the best bound. Each choice seen so far caps the bound that any
/// multipliers can give, and a small linear program picks the multipliers that look best in that light, in a
/// box around the best so far. Only time steps at which some choice overflowed are priced.
class CuttingPlanes {
 public:
  struct Trial {
    Choice choice;
    double cost, peak;
    std::vector<double> profile;
    double weight = 0;  ///< Its share in the cheapest mixture of the trials that fits.
  };

  /// `problem` must outlive this. `start` is where the first trial was found.
  CuttingPlanes(const Problem& problem, double limit, const Multipliers& start);

  /// Records the choice found at the last multipliers.
  const Trial& add(Choice choice);
  /// Nothing if no multipliers can gain more than `tolerance`.
  std::optional<Multipliers> next(double tolerance);

  /// What the last next() hoped to gain.
  double promise() const { return promise_; }
  Multipliers best_multipliers() const { return multipliers_at(&Coordinate::centre); }
  /// The cap on the bound at best_multipliers().
  double best_value() const { return cheapest_at(&Coordinate::centre).second; }
  /// The trial that is cheapest at the last multipliers.
  const Trial& cheapest() const { return trials_[cheapest_at(&Coordinate::last).first]; }
  const std::vector<Trial>& trials() const { return trials_; }

 private:
  struct Coordinate {
    int time_step;
    double centre, radius, last;
    bool is_at_edge = false;
  };
  Multipliers multipliers_at(double Coordinate::*point) const;
  std::pair<int, double> cheapest_at(double Coordinate::*point) const;
  double value_at(const Trial& trial, double Coordinate::*point) const;
  void watch_overflows(const Trial& trial);

  const Problem& problem_;
  double limit_;
  std::vector<Coordinate> coordinates_;
  std::vector<Trial> trials_;
  double promise_ = 0;
};

struct LinearSolution {
  std::vector<double> values;  ///< By variable.
  std::vector<double> duals;   ///< By row.
};

/// Maximises x[0] subject to x >= 0 and, for each row, row . x <= the row's last entry, which is not
/// negative. It is dense, for programs of a few dozen rows whose entries are near 1.
LinearSolution maximize_first(std::vector<std::vector<double>> rows);

}  // namespace dtplan::solver
