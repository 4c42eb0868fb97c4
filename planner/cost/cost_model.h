#pragma once

#include <optional>
#include <vector>

#include "planner/base/units.h"
#include "planner/cost/cluster.h"
#include "planner/sharding/move.h"
#include "planner/sharding/sharded_body.h"

namespace dtplan {

/// An all-reduce inside an operator, or the all-to-all of a Route.
struct Exchange {
  int value;
  AxisSet axes;
  Nanoseconds time;
  /// For a Route: what arrives from other ranks, over the whole mesh, if the rows are spread evenly.
  std::optional<double> routed_bytes{};
};

struct OpCost {
  Nanoseconds compute = 0;
  std::vector<Exchange> exchanges;

  Nanoseconds total() const;
};

/// Times on one mesh of one cluster, for the rank with the most to do.
class CostModel {
 public:
  CostModel(Mesh mesh, Cluster cluster);

  const Mesh& mesh() const { return mesh_; }
  const Cluster& cluster() const { return cluster_; }

  /// A roofline for the body as one fused kernel: the longer of its arithmetic and its memory traffic.
  OpCost op_cost(const Body& body, const ShardedBody& sharded) const;

  /// The sizes are those of the largest shard before and after.
  Nanoseconds move_time(const Move& move, int64_t bytes_before, int64_t bytes_after) const;

 private:
  /// How the worst-placed group along some axes lies in the network.
  struct GroupLinks {
    double ring_us = 0;  ///< The latency of one pass round a ring.
    double tree_us = 0;  ///< The latency of going up a tree.
    double direct_us = 0;
    double ring_gb_per_s = 0;
    double exchange_gb_per_s = 0;  ///< A rank's shard over the time to deal it out to the group.
    double direct_gb_per_s = 0;    ///< Between the two farthest members.
  };
  GroupLinks links_of(AxisSet axes) const;
  Nanoseconds kernel_time(double flops, DType dtype, double bytes) const;

  Mesh mesh_;
  Cluster cluster_;
  std::vector<GroupLinks> links_;  ///< By AxisSet.
};

}  // namespace dtplan
