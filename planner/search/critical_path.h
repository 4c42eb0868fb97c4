#pragma once

#include "planner/plan/timeline.h"
#include "planner/problem/formulation.h"

namespace dtplan {

/// How much of a simulated step's compute, and of its moves of weights, gradients and state in each lane,
/// lies on its critical path. The forward pass, the backward pass and the update are kept apart.
struct CriticalShares {
  static constexpr int kPeriods = 3;
  /// By period and Lane.
  std::array<std::array<double, kLanes>, kPeriods> shares{};
  /// The share of the critical path that those moves make up: about the most that better overlap could save.
  double exposed = 0;

  /// Moves `weight` of the way to `other`.
  /// What is left of an activation's all-gather or reduce-scatter, which a ring may hide.
  double of_rings = 1;

  void blend(const CriticalShares& other, double weight);
};

CriticalShares critical_shares(const Program& program);

/// Feeds the simulation back into the objective. A step's time is that of its longest path, so it is the
/// maximum of many sums. Its Lagrangian dual prices each piece of work by how much of the critical path flows
/// through it, which makes one sum again:
///
///     compute: c      a weight's move: l + (1 - l) * slowdown * c      an activation's: min(1, c + l)
///
/// where c and l are the critical shares of the compute and of the lane. A small move pays its share of a
/// bucket of `bucket_latencies`. Unless `may_pair`, moves between pairs of ranks are a last resort, since
/// NCCL's buffers for them take gigabytes. The arguments must outlive the result.
Formulation::Prices prices_of(const Formulation& formulation, const CostModel& costs, const Cluster& cluster,
                              const CriticalShares& critical, int bucket_latencies, bool may_pair);

}  // namespace dtplan
