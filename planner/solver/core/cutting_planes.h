#pragma once

#include <optional>
#include <vector>

#include "planner/solver/core/multipliers.h"

namespace dtplan::solver {

/// Maximises the Lagrangian dual L(m) by Kelley's cutting-plane method with a trust region (the box-step
/// method). Each choice x seen so far is a cut, and the next multipliers solve the linear program
///
///     maximise z  subject to  z <= cost(x) + sum over t of m[t] * (profile_t(x) - limit) for every x seen
///
/// with m in a box around the best multipliers so far. The box moves when the dual rises, and widens where it
/// held the answer back. Only time steps at which some choice overflowed get a multiplier. The program's
/// duals weigh the choices in the cheapest mixture that fits.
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

  /// The rise in the dual that the last next() predicted.
  double promise() const { return promise_; }
  Multipliers best_multipliers() const { return multipliers_at(&Coordinate::centre); }
  /// The cuts' upper estimate of the dual at best_multipliers().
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

/// The primal simplex method on a dense tableau: maximises x[0] subject to x >= 0 and, for each row, row . x
/// <= the row's last entry, which is not negative. For a few dozen rows whose entries are near 1.
LinearSolution maximize_first(std::vector<std::vector<double>> rows);

}  // namespace dtplan::solver
