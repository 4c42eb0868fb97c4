#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "planner/cost/cluster.h"
#include "planner/sharding/move.h"

namespace dtplan {

/// How a group of ranks lies in the domains of one level.
struct Spread {
  int members;  ///< The fewest in one domain.
  int domains;

  bool operator==(const Spread&) const = default;
};

/// By level, for the worst-placed group along `axes`.
std::vector<Spread> spread_of(const Mesh& mesh, AxisSet axes, const Cluster& cluster);
/// By level, for ranks that are scattered evenly over neighbouring nodes.
std::vector<Spread> spread_of(int ranks, int nodes, const Cluster& cluster);

/// An alpha-beta (latency and bandwidth) model of one group's collectives. Each takes the quickest of the
/// algorithms and protocols that NCCL has for it:
///
///     time = launch + latency + transfer + sqrt(ramp * transfer),  transfer = bytes * time per byte
///
/// A ring overlaps the middle two, so it has sqrt(latency^2 + transfer^2) in their place.
class CollectiveModel {
 public:
  struct Estimate {
    double microseconds;
    std::string_view algorithm, protocol;
  };

  CollectiveModel(const Cluster& cluster, const std::vector<Spread>& spread);

  /// `bytes` is the larger of a rank's two buffers, as in nccl-tests. The time never falls as it grows.
  Estimate estimate(MoveKind kind, double bytes) const;

 private:
  struct Method {
    std::string_view algorithm, protocol;
    double latency_us, us_per_byte;
    bool hides_latency;  ///< A ring's steps wait for either the link or its latency, not for both.
  };
  class Builder;

  double launch_us_;
  double ramp_us_ = 0;
  std::array<std::vector<Method>, static_cast<int>(MoveKind::permute) + 1> methods_;
};

}  // namespace dtplan
