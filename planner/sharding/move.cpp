#include "planner/sharding/move.h"

#include <algorithm>
#include <array>
#include <map>

#include "planner/base/text.h"

namespace dtplan {
namespace {

/// Whether `axes` can be taken off `placement`, or put on, without disturbing the other axes:
/// none of those may be nested inside one of them, or be a partial that has to be reduced before it.
bool can_detach(const Placement& placement, AxisSet axes) {
  for (int outer = 0; outer < count(placement); ++outer) {
    if (!has_axis(axes, outer)) continue;
    const AxisPlacement& moved = placement[outer];
    for (int inner = outer + 1; inner < count(placement); ++inner) {
      const AxisPlacement& other = placement[inner];
      if (other.kind != moved.kind) continue;
      if (moved.is_shard() && !has_axis(axes, inner) && other == moved) return false;
      if (!moved.is_partial()) continue;
      if (has_axis(axes, inner) ? other != moved : !other.reduction.commutes_with(moved.reduction))
        return false;
    }
  }
  return true;
}

/// Whether the shards stay as they are, and only change hands.
bool swaps_shards(const Placement& from, const Placement& to, AxisSet axes) {
  for (int axis = 0; axis < count(from); ++axis) {
    if (!has_axis(axes, axis)) continue;
    if (std::ranges::count(from, from[axis]) != 1 || std::ranges::count(to, from[axis]) != 1) return false;
  }
  return true;
}

double copies(const Placement& placement, const Mesh& mesh) {
  return mesh.group_size(axes_of_kind(placement, AxisPlacement::replicate) |
                         axes_of_kind(placement, AxisPlacement::partial));
}

/// Whether every shard is even, and no part of a dim is split in both placements by the moving axes.
bool is_regular_exchange(const Move& move, const Placement& from, const Placement& to, const Mesh& mesh) {
  for (int a = 0; a < count(from); ++a) {
    if (!has_axis(move.axes, a)) continue;
    if (from[a].sub_dim.size() != mesh.size(a) || to[a].sub_dim.size() != mesh.size(a)) return false;
    for (int b = 0; b < count(to); ++b) {
      if (has_axis(move.axes, b) && overlaps(from[a].sub_dim, to[b].sub_dim)) return false;
    }
  }
  return true;
}

/// The elements that ranks hold in both placements, summed over the mesh.
double elements_kept(const Shape& shape, const Placement& from, const Placement& to, const Mesh& mesh) {
  std::vector<AxisSet> splitting(shape.size());
  for (const Placement* placement : {&from, &to}) {
    for (int axis = 0; axis < count(from); ++axis) {
      if ((*placement)[axis].is_shard()) splitting[(*placement)[axis].sub_dim.dim] |= axis_bit(axis);
    }
  }
  std::map<std::pair<int, int>, double> shared_along;  // By dim, and the first rank with these shards.
  double kept = 0;
  for (const int rank : mesh.group(0, ~AxisSet{0})) {
    double elements = takes_part(to, mesh, rank) ? 1 : 0;
    for (int dim = 0; dim < count(shape); ++dim) {
      const int like = mesh.group_leader(rank, ~splitting[dim]);
      elements *= memoized(shared_along, {dim, like}, [&] {
        if (splitting[dim] == 0) return static_cast<double>(shape[dim]);
        return static_cast<double>(
            shared_length(held_runs(shape, dim, from, mesh, like), held_runs(shape, dim, to, mesh, like)));
      });
    }
    kept += elements;
  }
  return kept;
}

}  // namespace

std::string_view to_string(MoveKind kind) {
  constexpr std::array<std::string_view, 7> kNames = {
      "local", "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "permute"};
  return kNames[static_cast<int>(kind)];
}

std::string to_string(const Move& move, const Mesh& mesh) {
  return fmt::format("{} over {}", to_string(move.kind), join(mesh.names(move.axes), ","));
}

std::optional<Move> find_move(const Placement& from, const Placement& to) {
  Move move;
  for (int axis = 0; axis < count(from); ++axis) {
    const AxisPlacement& before = from[axis];
    const AxisPlacement& after = to[axis];
    if (before == after) continue;
    MoveKind kind = MoveKind::local;
    const bool rescales =
        before.is_partial() && after.is_partial() && before.reduction.commutes_with(after.reduction);
    if (!before.is_replicate() && !rescales && (after.is_partial() || after.is_single())) return std::nullopt;
    if (before.is_single() && !after.is_replicate()) return std::nullopt;
    if (before.is_single()) kind = MoveKind::broadcast;
    if (before.is_shard()) kind = after.is_shard() ? MoveKind::all_to_all : MoveKind::all_gather;
    if (before.is_partial() && !rescales)
      kind = after.is_shard() ? MoveKind::reduce_scatter : MoveKind::all_reduce;
    if (move.axes != 0 && kind != move.kind) return std::nullopt;
    move = {kind, move.axes | axis_bit(axis)};
  }
  if (move.axes == 0 || !can_detach(from, move.axes) || !can_detach(to, move.axes)) return std::nullopt;
  if (move.kind == MoveKind::all_to_all && swaps_shards(from, to, move.axes)) move.kind = MoveKind::permute;
  return move;
}

double bytes_moved(const Move& move, const TensorType& type, const Placement& from, const Placement& to,
                   const Mesh& mesh) {
  const double group = mesh.group_size(move.axes);
  const double held_after = static_cast<double>(type.bytes()) * copies(to, mesh);
  switch (move.kind) {
    case MoveKind::local:
      return 0;
    case MoveKind::all_gather:
    case MoveKind::broadcast:
      return held_after / group * (group - 1);
    case MoveKind::reduce_scatter:
      return held_after * (group - 1);
    case MoveKind::all_reduce:
      return held_after / group * 2 * (group - 1);
    default:
      if (is_regular_exchange(move, from, to, mesh)) return held_after / group * (group - 1);
      return held_after - elements_kept(type.shape, from, to, mesh) * size_of(type.dtype);
  }
}

}  // namespace dtplan
