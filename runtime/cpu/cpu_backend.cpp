#include "runtime/cpu/cpu_backend.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "runtime/cpu/combining.h"
#include "runtime/cpu/copying.h"
#include "runtime/cpu/primitives.h"

namespace dtplan::runtime::cpu {
namespace {

/// Slices, and along each axis that turns partial leaves the value on the first rank alone.
Array move_locally(const Array& shard, AxisSet axes, const Region& from, const Region& to) {
  Array result = take(shard, overlap(from, to));
  for (int axis = 0; axis < count(to.placement); ++axis) {
    const AxisPlacement& entry = to.placement[axis];
    if (!has_axis(axes, axis) || !entry.is_partial()) continue;
    if (from.placement[axis].is_partial()) {
      std::vector<double> numbers = numbers_of<double>(result);
      for (double& number : numbers)
        number = entry.reduction.kind == Reduction::avg ? number * to.mesh.size(axis)
                                                        : number / to.mesh.size(axis);
      result = array_of(result.type, numbers);
    }
    if (from.placement[axis].is_partial() || to.mesh.coordinate(to.rank, axis) == 0) continue;
    const Reduction::Kind kind = entry.reduction.kind;
    if (kind != Reduction::avg && kind != Reduction::max && kind != Reduction::min)
      result = neutral_array(result.type, entry.reduction);
  }
  return result;
}

/// A copy of `length` elements from `first` on.
Array stretch_of(const Array& array, int64_t first, int64_t length) {
  Array stretch = Array::allocate({{length}, array.type.dtype});
  std::memcpy(stretch.data(), array.data() + first * size_of(array.type.dtype), stretch.type.bytes());
  return stretch;
}

}  // namespace

Array CpuBackend::compute(const Launch& launch) {
  return std::visit(
      [&](const auto& primitive) -> Array {
        if constexpr (requires { run(primitive, launch); }) {
          return run(primitive, launch);
        } else {
          throw std::logic_error("a primitive has no CPU kernel");
        }
      },
      launch.step.primitive);
}

std::vector<Array> CpuBackend::exchange(const std::vector<int>& group,
                                        const std::function<Array(int)>& piece_for) {
  for (int member = 0; member < count(group); ++member)
    transport_.send(rank_, group[member], piece_for(member));
  std::vector<Array> pieces;
  for (const int peer : group) {
    pieces.push_back(transport_.receive(peer, rank_));
    if (peer != rank_) bytes_received_ += pieces.back().type.bytes();
  }
  return pieces;
}

/// Each member reduces one stretch and sends it to the rest, so all of them end with the same bits.
Array CpuBackend::all_reduce(const Array& shard, const std::vector<int>& group, const Reduction& reduction) {
  const auto start = [&](int member) { return shard.elements() * member / count(group); };
  const Array mine = combine(
      exchange(
          group,
          [&](int member) { return stretch_of(shard, start(member), start(member + 1) - start(member)); }),
      reduction);
  Array result = Array::allocate(shard.type);
  std::byte* target = result.data();
  for (const Array& piece : exchange(group, [&](int) { return stretch_of(mine, 0, mine.elements()); })) {
    target = std::copy_n(piece.data(), piece.type.bytes(), target);
  }
  return result;
}

Array CpuBackend::spread(const Array& shard, const std::vector<int>& group, const Region& from) {
  const int holder =
      *std::ranges::find_if(group, [&](int member) { return takes_part(from.placement, from.mesh, member); });
  if (holder == rank_) {
    for (const int member : group) transport_.send(rank_, member, take(shard, everything_in(shard.shape())));
  }
  Array received = transport_.receive(holder, rank_);
  if (holder != rank_) bytes_received_ += received.type.bytes();
  return received;
}

Array CpuBackend::redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) {
  if (move.kind == MoveKind::local) return move_locally(shard, move.axes, from, to);
  const std::vector<int> group = from.mesh.group(rank_, move.axes);
  const Reduction& reduction = from.placement[std::countr_zero(move.axes)].reduction;
  if (move.kind == MoveKind::all_reduce) return all_reduce(shard, group, reduction);

  if (move.kind == MoveKind::broadcast) return spread(shard, group, from);

  // In all the other collectives, each member is sent whatever it is to hold of this rank's shard.
  const std::vector<Array> pieces =
      exchange(group, [&](int member) { return take(shard, overlap(from, to.on_rank(group[member]))); });
  if (move.kind == MoveKind::reduce_scatter) return combine(pieces, reduction);
  Array result = Array::allocate({to.shape(), shard.type.dtype});
  for (int member = 0; member < count(group); ++member)
    put(result, overlap(to, from.on_rank(group[member])), pieces[member]);
  return result;
}

}  // namespace dtplan::runtime::cpu
