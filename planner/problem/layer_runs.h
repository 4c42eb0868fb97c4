#pragma once

#include "planner/problem/solving.h"

namespace dtplan {

/// Solves the problem of a deep stack of layers in about the time of a shallow one's. The layers are tied in
/// a few runs, each of which chooses as one, and memory is watched only at the time steps where a choice has
/// overflowed. That finds nearly the best choice, since the order of like layers matters only to the memory.
class LayerRuns {
 public:
  /// `formulation` must outlive this.
  explicit LayerRuns(const Formulation& formulation);

  /// As solve_within(), to which it falls back for a small graph, or if nothing that it finds fits. If
  /// `proves`, the bounds hold for all choices, from one Lagrangian solve of the whole problem. If not, they
  /// and the cutoff are only for those that keep to the runs.
  ShortlistSolution solve(const Shortlists& shortlists, const solver::SolveOptions& options,
                          bool proves = false, const Formulation::Prices* prices = nullptr) const;
  /// The number of runs, or 0 if the layers are not tied.
  int runs() const { return leaders_.empty() ? 0 : kRuns; }
  const Formulation& formulation() const { return formulation_; }

 private:
  /// With four, memory can be traded for time in quarters.
  static constexpr int kRuns = 4;
  const Formulation& formulation_;
  std::vector<int> leaders_;  ///< Empty if too little would be tied.
};

}  // namespace dtplan
