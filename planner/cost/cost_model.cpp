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

/// Cuts the local shapes of an op on ragged tensors down to the rows that are routed. A grouped matmul then
/// has a group for each expert that gets any row, and reads only those experts' weights.
void keep_routed_rows(const Body& body, const ShardedBody& sharded, std::vector<Shape>& local) {
  Ragged ragged;
  double share = 0, rows = 0;
  for (int value = 0; value < count(local); ++value) {
    const TensorType& type = body.equations[value].type;
    if (!type.is_ragged() || (value >= body.input_count() && std::ranges::count(body.results, value) == 0))
      continue;
    ragged = type.ragged;
    share = std::max(share, routed_share(ragged, sharded.values[value].made));
    rows = static_cast<double>(local[value][0]);
  }
  if (ragged.experts == 0) return;
  const auto scale = [](int64_t& size, double factor) {
    size = std::llround(std::ceil(static_cast<double>(size) * factor));
  };
  double busy = 1;  // The share of the experts.
  if (body.contains<prim::Contract>() && rows > 0) {
    const auto is_grouped = [](const Equation& one) { return one.type.is_ragged() && one.type.rank() == 3; };
    const Shape& grouped = local[std::ranges::find_if(body.equations, is_grouped) - body.equations.begin()];
    busy = 1 - std::pow(1 - share, static_cast<double>(grouped[0]));
  }
  for (int value = 0; value < count(local); ++value) {
    const TensorType& type = body.equations[value].type;
    const bool is_grouped = busy < 1 && type.rank() == 3;
    if (type.is_ragged()) scale(local[value][0], is_grouped ? share / busy : share);
    if (is_grouped && (type.is_ragged() || value != body.results[0]))
      scale(local[value][type.is_ragged() ? 1 : 0], busy);
  }
}

/// The busiest rank of a causal problem has as much work as if it held this last share of the rows. A cut
/// into n parts with a period of p of the rows moves its rows' mean position on by p(n - 1) / 2n.
double own_rows_share(const Body& body, const ShardedBody& sharded, const Mesh& mesh) {
  if (!body.causal_rows) return 1;
  const auto [value, dim] = *body.causal_rows;
  const Shape& shape = body.equations[value].type.shape;
  const Placement& placement = sharded.values[value].made;
  const auto rows = static_cast<double>(std::max<int64_t>(1, shape[dim]));
  double share = 1;
  for (int axis = 0; axis < count(placement); ++axis) {
    const SubDim& cut = placement[axis].sub_dim;
    if (!placement[axis].is_shard() || cut.dim != dim) continue;
    if (cut.size() != mesh.size(axis))
      return static_cast<double>(local_shape(shape, placement, mesh)[dim]) / rows;
    share -= static_cast<double>(cut.period - cut.unit) / rows;
  }
  return share;
}

}  // namespace

Nanoseconds OpCost::total() const {
  Nanoseconds time = compute;
  for (const Exchange& exchange : exchanges) time += exchange.time;
  return time;
}

CostModel::CostModel(Mesh mesh, Cluster cluster) : mesh_(std::move(mesh)), cluster_(std::move(cluster)) {
  check_cluster(cluster_);
  cluster_.gpu = running_gpu(cluster_);
  auto groups = std::make_shared<std::vector<CollectiveModel>>();
  for (AxisSet axes = 0; axes < axis_bit(mesh_.axis_count()); ++axes)
    groups->emplace_back(cluster_, spread_of(mesh_, axes, cluster_));
  if (mesh_.has_pipeline())
    groups->emplace_back(cluster_, spread_of(mesh_.whole(), axis_bit(mesh_.pipeline_position()), cluster_));
  groups_ = std::move(groups);
}

Nanoseconds CostModel::send_time(int64_t bytes) const {
  return whole_nanoseconds(
      1e3 * groups_->back().estimate(MoveKind::permute, static_cast<double>(bytes)).microseconds);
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
  keep_routed_rows(body, sharded, local);
  cost.compute = kernel_time(body, sharded, mesh_, local);
  return cost;
}

Nanoseconds CostModel::kernel_time(const Body& body, const ShardedBody& sharded, const Mesh& mesh,
                                   const std::vector<Shape>& local) const {
  const double own_rows =
      std::lerp(own_rows_share(body, sharded, mesh), 1.0, cluster_.framework.causal_balance);
  return whole_nanoseconds(kernel_ns(cluster_.gpu, body, local, own_rows));
}

Nanoseconds CostModel::piece_time(const Body& body, const ShardedBody& sharded, const Mesh& pieces) const {
  std::vector<Shape> local;
  for (int value = 0; value < count(body.equations); ++value)
    local.push_back(local_shape(body.equations[value].type.shape, sharded.values[value].made, pieces));
  return kernel_time(body, sharded, pieces, local);
}

Nanoseconds CostModel::pass_time(double bytes) const {
  return whole_nanoseconds(kernel_ns(cluster_.gpu, 0, bytes));
}

Nanoseconds CostModel::move_time(const Move& move, int64_t bytes_before, int64_t bytes_after) const {
  if (move.kind == MoveKind::local) return pass_time(2 * static_cast<double>(bytes_after));
  auto bytes = static_cast<double>(std::max(bytes_before, bytes_after));
  if (move.kind == MoveKind::all_to_all && ragged_.experts > 0)
    return whole_nanoseconds(1e3 * ragged_all_to_all_us(move.axes, bytes));
  // Uneven shards are padded to the largest.
  if (move.kind == MoveKind::all_gather || move.kind == MoveKind::reduce_scatter)
    bytes = static_cast<double>(std::min(bytes_before, bytes_after)) * mesh_.group_size(move.axes);
  return whole_nanoseconds(1e3 *
                           (*groups_)[move.axes].estimate(move.kind, bytes * bucket_members_).microseconds /
                           bucket_members_);
}

double CostModel::ragged_all_to_all_us(AxisSet axes, double bytes) const {
  if (cluster_.framework.dispatcher == Dispatcher::alltoall)
    return (*groups_)[axes].estimate(MoveKind::all_to_all, bytes).microseconds +
           1e-3 * static_cast<double>(pass_time(2 * bytes));
  const auto [in_node, nodes] = spread_of(mesh_, axes, cluster_).front();
  // The share of the rows that are left if a token goes once to each of so many places.
  const auto share_for = [&](int places) {
    double missed =
        1;  // The chance that a place has none of its experts, which are drawn without replacement.
    for (int drawn = 0; drawn < ragged_.choices; ++drawn)
      missed *= std::max(0.0, 1 - static_cast<double>(ragged_.experts) / places / (ragged_.experts - drawn));
    return std::min(1.0, places * (1 - missed) / ragged_.choices);
  };
  const double to_ranks = bytes * share_for(mesh_.group_size(axes));
  const double across = (*groups_)[axes]
                            .estimate(MoveKind::all_to_all, nodes == 1 ? to_ranks : bytes * share_for(nodes))
                            .microseconds;
  if (nodes == 1 || in_node == 1) return across;
  return std::max(across, CollectiveModel(cluster_, spread_of(in_node, 1, cluster_))
                              .estimate(MoveKind::all_to_all, to_ranks)
                              .microseconds);
}

CostModel CostModel::moving(const TensorType& type) const {
  CostModel model = *this;
  model.ragged_ = type.ragged;
  return model;
}

CostModel CostModel::in_buckets_of(int members) const {
  CostModel model = *this;
  model.bucket_members_ = members;
  return model;
}

}  // namespace dtplan
