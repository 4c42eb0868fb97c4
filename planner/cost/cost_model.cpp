#include "planner/cost/cost_model.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace dtplan {
namespace {

/// A GB a second is a byte a nanosecond, so bytes / rate is a time already.
Nanoseconds whole_nanoseconds(double time) {
  constexpr double kLongest = 1e14;  // Over a day. Keeps a whole step's sum from overflowing.
  return static_cast<Nanoseconds>(std::ceil(std::min(time, kLongest)));
}

/// The fewest members that a group along `axes` has in one domain of `gpus` ranks, and the most domains it
/// spans.
std::pair<int, int> spread_over_domains(const Mesh& mesh, AxisSet axes, int gpus) {
  const std::vector<int> offsets = mesh.group(0, axes);
  int fewest = count(offsets);
  int most_domains = 1;
  if (gpus == 0) return {fewest, most_domains};
  std::vector<bool> seen(
      std::min(gpus, mesh.rank_count()));  // Groups that start alike in a domain lie alike.
  for (const int leader : mesh.group(0, ~axes)) {
    if (seen[leader % gpus]) continue;
    seen[leader % gpus] = true;
    int domains = 0;
    for (size_t first = 0, next = 0; first < offsets.size(); first = next, ++domains) {
      while (next < offsets.size() && (leader + offsets[next]) / gpus == (leader + offsets[first]) / gpus)
        ++next;
      fewest = std::min(fewest, static_cast<int>(next - first));
    }
    most_domains = std::max(most_domains, domains);
  }
  return {fewest, most_domains};
}

/// Multiplies and adds of a contraction whose operands have these local shapes.
double contraction_flops(const prim::Contract& contract, const Shape& lhs, const Shape& rhs) {
  double flops = 2 * static_cast<double>(element_count(lhs));
  for (int dim = 0; dim < count(rhs); ++dim) {
    if (std::ranges::count(contract.lhs, contract.rhs[dim]) == 0) flops *= static_cast<double>(rhs[dim]);
  }
  return flops;
}

/// `local` has the shapes of the values up to the step's own.
double step_flops(const Step& step, const std::vector<Shape>& local) {
  if (const auto* contract = step.as<prim::Contract>())
    return contraction_flops(*contract, local[step.operands[0]], local[step.operands[1]]);
  if (step.as<prim::Linalg>() != nullptr) {
    return 2 * static_cast<double>(element_count(local[step.operands.back()])) *
           static_cast<double>(local[step.operands[0]].back());
  }
  const auto* custom = step.as<prim::Custom>();
  if (custom == nullptr || custom->result > 0) return 0;
  std::map<int, int64_t> sizes;
  for (size_t operand = 0; operand < step.operands.size(); ++operand) {
    const std::vector<int>& labels = custom->kernel->inputs[operand];
    for (size_t dim = 0; dim < labels.size(); ++dim)
      sizes[labels[dim]] = std::max(sizes[labels[dim]], local[step.operands[operand]][dim]);
  }
  double flops = custom->kernel->flops;
  for (const auto& [label, size] : sizes) flops *= static_cast<double>(size);
  return flops;
}

/// The share of a causal problem's work that the rank with the last rows cannot skip.
double causal_share(const Body& body, const std::vector<Shape>& local) {
  if (!body.causal_rows) return 1;
  const auto [value, dim] = *body.causal_rows;
  const int64_t rows = std::max<int64_t>(1, body.steps[value].type.shape[dim]);
  return 1 - static_cast<double>(local[value][dim]) / static_cast<double>(2 * rows);
}

/// The bytes that a fused kernel reads and writes: its inputs and results, but of a table only what it looks
/// up.
double traffic(const Body& body, const std::vector<Shape>& local) {
  const auto bytes = [&](int value) {
    return static_cast<double>(element_count(local[value])) * size_of(body.steps[value].type.dtype);
  };
  std::vector<double> read(body.input_count());
  for (int value = 0; value < count(body.steps); ++value) {
    const Step& step = body.steps[value];
    for (int operand = 0; operand < count(step.operands); ++operand) {
      const int source = step.operands[operand];
      const bool picks =
          operand == 0 && (step.as<prim::Gather>() != nullptr || step.as<prim::Slice>() != nullptr);
      if (source < count(read)) read[source] += bytes(picks ? value : source);
    }
  }
  double total = 0;
  for (int slot = 0; slot < count(read); ++slot) total += std::min(read[slot], bytes(slot));
  for (const int result : body.results) total += bytes(result);
  return total;
}

}  // namespace

Nanoseconds OpCost::total() const {
  Nanoseconds time = compute;
  for (const Exchange& exchange : exchanges) time += exchange.time;
  return time;
}

CostModel::CostModel(Mesh mesh, Cluster cluster) : mesh_(std::move(mesh)), cluster_(std::move(cluster)) {
  check_cluster(cluster_);
  for (AxisSet axes = 0; axes < axis_bit(mesh_.axis_count()); ++axes) links_.push_back(links_of(axes));
}

CostModel::GroupLinks CostModel::links_of(AxisSet axes) const {
  constexpr double kUnlimited = std::numeric_limits<double>::infinity();
  GroupLinks links{0, 0, 0, kUnlimited, kUnlimited, kUnlimited};
  const double ranks = mesh_.group_size(axes);
  int inner_members = 1;
  auto inner_domains = static_cast<int>(ranks);
  for (const NetworkLevel& level : cluster_.levels) {
    const auto [members, domains] = spread_over_domains(mesh_, axes, level.gpus);
    if (domains < inner_domains) {
      const double joined = static_cast<double>(inner_domains) / domains;
      links.ring_us += (inner_domains - domains) * level.hop_us;
      links.tree_us +=
          (inner_domains == ranks && level.gpus != 0 ? joined - 1 : std::ceil(std::log2(joined))) *
          level.hop_us;
      links.direct_us = level.hop_us;
      // Rings leave a domain through the links of all its members at once.
      links.ring_gb_per_s = std::min(links.ring_gb_per_s, inner_members * level.gb_per_s);
      const double share = std::max(1, members - inner_members) / ranks;
      links.exchange_gb_per_s = std::min(links.exchange_gb_per_s, level.gb_per_s / share);
      links.direct_gb_per_s = std::min(links.direct_gb_per_s, level.gb_per_s);
    }
    inner_members = members;
    inner_domains = domains;
  }
  return links;
}

Nanoseconds CostModel::kernel_time(double flops, DType dtype, double bytes) const {
  const Gpu& gpu = cluster_.gpu;
  double tflops = dtype == DType::float64 ? gpu.float64_tflops : gpu.float32_tflops;
  if (size_of(dtype) <= 2) tflops = gpu.half_tflops;
  return std::max<Nanoseconds>(
      1,
      whole_nanoseconds(gpu.launch_us * 1e3 + std::max(flops / (tflops * 1e3), bytes / gpu.memory_gb_per_s)));
}

OpCost CostModel::op_cost(const Body& body, const ShardedBody& sharded) const {
  OpCost cost;
  std::vector<Shape> local;
  double flops = 0;
  for (int value = 0; value < count(body.steps); ++value) {
    const Step& step = body.steps[value];
    local.push_back(local_shape(step.type.shape, sharded.values[value].made, mesh_));
    flops += step_flops(step, local);
    if (const AxisSet axes = sharded.values[value].routed_axes; axes != 0) {
      // No more rows move than there are, or than the bins hold.
      const int64_t bytes = std::min(element_count(local[value]), element_count(local[step.operands[0]])) *
                            size_of(step.type.dtype);
      const double leaving = 1 - 1.0 / mesh_.group_size(axes);
      cost.exchanges.push_back({value, axes, move_time({MoveKind::all_to_all, axes}, bytes, bytes),
                                static_cast<double>(bytes) * leaving * mesh_.rank_count()});
    }
    if (const AxisSet axes = sharded.values[value].reduced_axes; axes != 0) {
      const int64_t bytes = element_count(local[value]) * size_of(step.type.dtype);
      cost.exchanges.push_back({value, axes, move_time({MoveKind::all_reduce, axes}, bytes, bytes)});
    }
  }
  // Tensor cores accumulate in float32 at the rate of the operator's own dtype.
  const DType dtype = body.results.empty() ? DType::float32 : body.result_type(0).dtype;
  cost.compute =
      kernel_time(flops * body.dense_share * causal_share(body, local), dtype, traffic(body, local));
  return cost;
}

Nanoseconds CostModel::move_time(const Move& move, int64_t bytes_before, int64_t bytes_after) const {
  const auto larger = static_cast<double>(std::max(bytes_before, bytes_after));
  if (move.kind == MoveKind::local)
    return kernel_time(0, DType::float32, 2 * static_cast<double>(bytes_after));
  const GroupLinks& links = links_[move.axes];
  const double others = mesh_.group_size(move.axes) - 1;
  double latency_us = links.direct_us;
  double transfer = 0;
  switch (move.kind) {
    case MoveKind::all_gather:
    case MoveKind::reduce_scatter:
      latency_us = links.ring_us;
      // Uneven shards are padded to the largest.
      transfer = static_cast<double>(std::min(bytes_before, bytes_after)) * others / links.ring_gb_per_s;
      break;
    case MoveKind::all_reduce:
      latency_us = 2 * std::min(links.ring_us, links.tree_us);
      transfer = 2 * larger * others / (others + 1) / links.ring_gb_per_s;
      break;
    case MoveKind::broadcast:
      latency_us = links.ring_us;
      transfer = larger / links.ring_gb_per_s;
      break;
    case MoveKind::all_to_all:
      latency_us = links.tree_us;
      transfer = larger / links.exchange_gb_per_s;
      break;
    default:
      transfer = larger / links.direct_gb_per_s;
  }
  return std::max<Nanoseconds>(
      1, whole_nanoseconds((cluster_.collective_launch_us + latency_us) * 1e3 + transfer));
}

}  // namespace dtplan
