#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "planner/base/units.h"
#include "planner/cost/cluster.h"
#include "planner/sharding/move.h"
#include "planner/sharding/sharded_body.h"

namespace dtplan {

class CollectiveModel;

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
  const Framework& framework() const { return cluster_.framework; }

  /// A roofline model of the body as one fused kernel, launch + max(flops / rate, bytes / bandwidth), plus
  /// the collectives inside it.
  OpCost op_cost(const Body& body, const ShardedBody& sharded) const;

  /// The kernel alone, on one piece; see Mesh::with_pieces().
  Nanoseconds piece_time(const Body& body, const ShardedBody& sharded, const Mesh& pieces) const;
  /// A kernel that only reads and writes so many bytes.
  Nanoseconds pass_time(double bytes) const;

  /// The sizes are those of the largest shard before and after.
  Nanoseconds move_time(const Move& move, int64_t bytes_before, int64_t bytes_after) const;
  /// Of a rank's shard to its counterpart in another stage, over the slowest link that the pipeline has.
  Nanoseconds send_time(int64_t bytes) const;
  /// A model in which a collective costs its share of a bucket of so many like it.
  CostModel in_buckets_of(int members) const;
  /// A model of this tensor's moves. If it is ragged, its all-to-alls are those of the Dispatcher.
  CostModel moving(const TensorType& type) const;

 private:
  Nanoseconds kernel_time(const Body& body, const ShardedBody& sharded, const Mesh& mesh,
                          const std::vector<Shape>& local) const;
  double ragged_all_to_all_us(AxisSet axes, double bytes) const;

  Mesh mesh_;
  Cluster cluster_;
  int bucket_members_ = 1;
  Ragged ragged_{};
  std::shared_ptr<const std::vector<CollectiveModel>> groups_;  ///< By AxisSet, and then the pipeline's.
};

}  // namespace dtplan
