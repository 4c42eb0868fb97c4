#pragma once

#include <vector>

#include "planner/solver/core/incidence.h"

namespace dtplan {

/// A solved problem, from which the choices of a few nodes can be cut out and made again.
class SolvedProblem {
 public:
  SolvedProblem(solver::Problem problem, solver::Choice choice);

  const solver::Choice& choice() const { return choice_; }
  double peak() const;

  /// The problem over `nodes`, numbered as listed, in which every other node keeps its state. It has only the
  /// costs that they bear on, but all the memory; one more node, of one state, holds the others' share.
  solver::Problem window(const std::vector<int>& nodes) const;

 private:
  solver::Problem problem_;
  solver::Choice choice_;
  solver::Incidence incidence_;
  std::vector<double> profile_;
};

}  // namespace dtplan
