#include "planner/cost/cost_model.h"

#include <algorithm>
#include <cmath>

#include "planner/cost/collectives.h"
#include "planner/cost/kernel_time.h"

namespace dtplan {
namespace {

Nanoseconds whole_nanoseconds(double time) {
  constexpr double kLongest = 1e14;  // Over a day. Keeps a whole step's sum from overflowing.
  return static_cast<Nanoseconds>(std::ceil(std::clamp(time, 1.0, kLongest)));
}

}  // namespace

Nanoseconds OpCost::total() const {
  Nanoseconds time = compute;
  for (const Exchange& exchange : exchanges) time += exchange.time;
  return time;
}

CostModel::CostModel(Mesh mesh, Cluster cluster) : mesh_(std::move(mesh)), cluster_(std::move(cluster)) {
  check_cluster(cluster_);
  auto groups = std::make_shared<std::vector<CollectiveModel>>();
  for (AxisSet axes = 0; axes < axis_bit(mesh_.axis_count()); ++axes)
    groups->emplace_back(cluster_, spread_of(mesh_, axes, cluster_));
  groups_ = std::move(groups);
}

OpCost CostModel::op_cost(const Body& body, const ShardedBody& sharded) const {
  OpCost cost;
  std::vector<Shape> local;
  for (int value = 0; value < count(body.equations); ++value) {
    const Equation& equation = body.equations[value];
    local.push_back(local_shape(equation.type.shape, sharded.values[value].made, mesh_));
    if (const AxisSet axes = sharded.values[value].routed_axes; axes != 0) {
      // No more rows move than there are, or than the bins hold.
      const int64_t bytes =
          std::min(element_count(local[value]), element_count(local[equation.operands[0]])) *
          size_of(equation.type.dtype);
      const double leaving = 1 - 1.0 / mesh_.group_size(axes);
      cost.exchanges.push_back({value, axes, move_time({MoveKind::all_to_all, axes}, bytes, bytes),
                                static_cast<double>(bytes) * leaving * mesh_.rank_count()});
    }
    if (const AxisSet axes = sharded.values[value].reduced_axes; axes != 0) {
      const int64_t bytes = element_count(local[value]) * size_of(equation.type.dtype);
      cost.exchanges.push_back({value, axes, move_time({MoveKind::all_reduce, axes}, bytes, bytes)});
    }
  }
  cost.compute = whole_nanoseconds(kernel_ns(cluster_.gpu, body, local));
  return cost;
}

Nanoseconds CostModel::move_time(const Move& move, int64_t bytes_before, int64_t bytes_after) const {
  if (move.kind == MoveKind::local)
    return whole_nanoseconds(kernel_ns(cluster_.gpu, 0, 2 * static_cast<double>(bytes_after)));
  auto bytes = static_cast<double>(std::max(bytes_before, bytes_after));
  // Uneven shards are padded to the largest.
  if (move.kind == MoveKind::all_gather || move.kind == MoveKind::reduce_scatter)
    bytes = static_cast<double>(std::min(bytes_before, bytes_after)) * mesh_.group_size(move.axes);
  return whole_nanoseconds(1e3 *
                           (*groups_)[move.axes].estimate(move.kind, bytes * bucket_members_).microseconds /
                           bucket_members_);
}

CostModel CostModel::in_buckets_of(int members) const {
  CostModel model = *this;
  model.bucket_members_ = members;
  return model;
}

}  // namespace dtplan
