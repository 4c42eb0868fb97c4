#include "planner/sharding/placement.h"

#include <algorithm>
#include <cmath>

namespace dtplan {
namespace {

/// Whether an earlier axis splits the very same sub-dim, so that `axis` splits that axis's chunks.
bool is_nested(const Placement& placement, int axis) {
  const auto own = placement.begin() + axis;
  return own->is_shard() && std::find(placement.begin(), own, *own) != own;
}

/// What `rank` holds of the sub-dim of `outermost`, once every axis nested in it has had its turn.
Run held_positions(const Placement& placement, int outermost, const Mesh& mesh, int rank) {
  Run held{0, placement[outermost].sub_dim.size()};
  for (int axis = outermost; axis < count(placement); ++axis) {
    if (placement[axis] != placement[outermost]) continue;
    const int64_t chunk = ceil_div(held.size, mesh.size(axis));
    const int64_t skipped = std::min(held.size, chunk * mesh.coordinate(rank, axis));
    held = {held.begin + skipped, std::min(chunk, held.size - skipped)};
  }
  return held;
}

}  // namespace

std::optional<Placement> canonical(Placement placement, const Mesh& mesh) {
  const int axes = count(placement);
  for (int axis = 0; axis < axes; ++axis) {
    const bool empty = placement[axis].is_shard() && placement[axis].sub_dim.period == 0;
    if (mesh.size(axis) == 1 || empty) placement[axis] = {};
  }
  const Placement given = placement;
  for (int outermost = 0; outermost < axes; ++outermost) {
    if (!given[outermost].is_shard() || is_nested(given, outermost)) continue;
    SubDim rest = given[outermost].sub_dim;
    bool even = true;
    for (int axis = outermost; axis < axes; ++axis) {
      if (given[axis] != given[outermost]) continue;
      even = even && rest.size() % mesh.size(axis) == 0;
      placement[axis].sub_dim = rest;
      if (!even) continue;
      rest.period /= mesh.size(axis);
      placement[axis].sub_dim.unit = rest.period;
    }
  }
  for (int a = 0; a < axes; ++a) {
    for (int b = a + 1; b < axes; ++b) {
      if (!given[a].is_shard() || !given[b].is_shard() || given[a] == given[b]) continue;
      if (overlaps(placement[a].sub_dim, placement[b].sub_dim)) return std::nullopt;
    }
  }
  return placement;
}

std::optional<Placement> as_plain(const Placement& placement, const Shape& shape, const Mesh& mesh) {
  Placement plain = placement;
  for (AxisPlacement& entry : plain) {
    if (entry.is_shard()) entry.sub_dim = SubDim::whole(shape, entry.sub_dim.dim);
  }
  if (plain != placement && canonical(plain, mesh) != placement) return std::nullopt;
  return plain;
}

Shape local_shape(const Shape& shape, const Placement& placement, const Mesh& mesh, int rank) {
  Shape local = shape;
  for (int axis = 0; axis < count(placement); ++axis) {
    if (!placement[axis].is_shard() || is_nested(placement, axis)) continue;
    const SubDim& sub_dim = placement[axis].sub_dim;
    local[sub_dim.dim] =
        local[sub_dim.dim] / sub_dim.size() * held_positions(placement, axis, mesh, rank).size;
  }
  return local;
}

int64_t local_bytes(const TensorType& type, const Placement& placement, const Mesh& mesh) {
  Shape shape = local_shape(type.shape, placement, mesh);
  if (type.is_ragged())
    shape[0] = std::llround(std::ceil(static_cast<double>(shape[0]) * routed_share(type.ragged, placement)));
  return element_count(shape) * size_of(type.dtype);
}

double routed_share(const Ragged& ragged, const Placement& placement) {
  const bool is_uneven = std::ranges::any_of(
      placement, [&](const AxisPlacement& entry) { return splits_experts(entry, ragged); });
  return std::min(1.0, ragged.density() * (is_uneven ? ragged.imbalance : 1));
}

std::vector<Run> held_runs(const Shape& shape, int dim, const Placement& placement, const Mesh& mesh,
                           int rank) {
  std::vector<int> axes;
  for (int axis = 0; axis < count(placement); ++axis) {
    if (placement[axis].is_shard() && placement[axis].sub_dim.dim == dim && !is_nested(placement, axis))
      axes.push_back(axis);
  }
  // From the coarsest sub-dim to the finest, so that each run is a whole number of the next one's periods.
  std::ranges::sort(axes, std::greater(), [&](int axis) {
    return std::pair(placement[axis].sub_dim.period, placement[axis].sub_dim.unit);
  });
  std::vector<Run> runs = {{0, shape[dim]}};
  for (const int axis : axes) {
    const SubDim& sub_dim = placement[axis].sub_dim;
    const Run held = held_positions(placement, axis, mesh, rank);
    if (held.size == 0) return {};
    if (held.size == sub_dim.size()) continue;
    std::vector<Run> finer;
    for (const Run& run : runs) {
      for (int64_t start = run.begin; start < run.begin + run.size; start += sub_dim.period) {
        finer.push_back({start + held.begin * sub_dim.unit, held.size * sub_dim.unit});
      }
    }
    runs = std::move(finer);
  }
  return runs;
}

int64_t shared_length(const std::vector<Run>& a, const std::vector<Run>& b) {
  int64_t shared = 0;
  for (size_t i = 0, j = 0; i < a.size() && j < b.size();) {
    const int64_t a_end = a[i].begin + a[i].size;
    const int64_t b_end = b[j].begin + b[j].size;
    shared += std::max<int64_t>(0, std::min(a_end, b_end) - std::max(a[i].begin, b[j].begin));
    ++(a_end < b_end ? i : j);
  }
  return shared;
}

bool takes_part(const Placement& placement, const Mesh& mesh, int rank) {
  for (int axis = 0; axis < count(placement); ++axis) {
    if (placement[axis].is_single() && placement[axis].coordinate != mesh.coordinate(rank, axis))
      return false;
  }
  return true;
}

AxisSet axes_of_kind(const Placement& placement, AxisPlacement::Kind kind) {
  AxisSet axes = 0;
  for (int axis = 0; axis < count(placement); ++axis) {
    if (placement[axis].kind == kind) axes |= axis_bit(axis);
  }
  return axes;
}

}  // namespace dtplan
