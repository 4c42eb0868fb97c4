#include "runtime/cpu/cpu_backend.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "planner/base/text.h"
#include "runtime/cpu/primitives.h"
#include "runtime/host/combining.h"
#include "runtime/host/copying.h"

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

TensorType type_of(const Selection& selection, DType dtype) {
  TensorType type{{}, dtype};
  for (const Indices& indices : selection) type.shape.push_back(static_cast<int64_t>(indices.size()));
  return type;
}

const Reduction& reduction_of(const Move& move, const Region& from) {
  return from.placement[std::countr_zero(move.axes)].reduction;
}

Meeting meeting_for(std::string_view collective, AxisSet axes, const Region& region) {
  Group group = region.mesh.group(region.rank, axes);
  const int position = member_index(group, region.rank);
  return {std::move(group), position,
          fmt::format("{} over {}", collective, join(region.mesh.names(axes), ", "))};
}

}  // namespace

Array CpuBackend::compute(const Launch& launch) { return cpu::compute(launch); }

Array CpuBackend::spread(const Meeting& meeting, const Array& shard, const Region& from, const Region& to) {
  const auto holder =
      std::ranges::find_if(meeting.group,
                           [&](int rank) { return takes_part(from.placement, from.mesh, rank); }) -
      meeting.group.begin();
  const Array nothing = Array::allocate({{0}, shard.type.dtype});
  std::vector<TensorType> expected(meeting.group.size(), nothing.type);
  expected[holder].shape = to.shape();
  if (holder != meeting.position) bytes_received_ += expected[holder].bytes();
  const std::vector pieces(expected.size(), holder == meeting.position ? shard : nothing);
  return collectives_.exchange(meeting, pieces, expected)[holder];
}

/// Each member is sent whatever it is to hold of this rank's shard.
Array CpuBackend::regroup(const Meeting& meeting, const Array& shard, const Move& move, const Region& from,
                          const Region& to) {
  std::vector<Array> pieces;
  std::vector<TensorType> expected;
  for (const int peer : meeting.group) {
    pieces.push_back(move.kind == MoveKind::all_gather ? shard
                                                       : take(shard, overlap(from, to.on_rank(peer))));
    expected.push_back(type_of(overlap(to, from.on_rank(peer)), shard.type.dtype));
    if (peer != from.rank) bytes_received_ += expected.back().bytes();
  }
  if (move.kind == MoveKind::reduce_scatter)
    return collectives_.reduce_scatter(meeting, pieces, reduction_of(move, from));
  pieces = collectives_.exchange(meeting, pieces, expected);
  Array result = Array::allocate({to.shape(), shard.type.dtype});
  for (int member = 0; member < count(pieces); ++member)
    put(result, overlap(to, from.on_rank(meeting.group[member])), pieces[member]);
  return result;
}

Array CpuBackend::exchange_rows(const RowExchange& exchange, const Array& rows, const Array& table) {
  Array result = Array::allocate({{exchange.out_rows(), rows.shape()[1]}, rows.type.dtype});
  // The rows that stay unwritten are masked later, which reads them.
  std::fill_n(result.data(), result.type.bytes(), std::byte{0});
  const std::vector<int64_t> sizes = numbers_of<int64_t>(table);
  collectives_.exchange_rows(exchange, rows, result, sizes);
  bytes_received_ += exchange.bytes_received(sizes);
  return result;
}

Array CpuBackend::transfer(int /*command*/, const Array& shard, const TensorType& type, int from, int to) {
  const bool receives = !shard.storage;
  const Group group = {std::min(from, to), std::max(from, to)};
  const int peer = member_index(group, receives ? from : to);
  std::vector pieces(2, Array::allocate({{0}, type.dtype}));
  std::vector expected(2, pieces[0].type);
  if (receives) {
    expected[peer] = type;
    bytes_received_ += type.bytes();
  } else {
    pieces[peer] = shard;
  }
  return collectives_.exchange({group, 1 - peer, "send between stages"}, pieces, expected)[peer];
}

Array CpuBackend::pass_on(const Array& piece, const Group& group, int member) {
  const int members = count(group), before = (member + members - 1) % members;
  std::vector pieces(members, Array::allocate({{0}, piece.type.dtype}));
  std::vector expected(members, pieces[0].type);
  pieces[(member + 1) % members] = piece;
  expected[before] = piece.type;
  bytes_received_ += piece.type.bytes();
  return collectives_.exchange({group, member, "turn of a ring"}, pieces, expected)[before];
}

Array CpuBackend::redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) {
  if (move.kind == MoveKind::local) return move_locally(shard, move.axes, from, to);
  const Meeting meeting = meeting_for(to_string(move.kind), move.axes, from);
  if (move.kind == MoveKind::broadcast) return spread(meeting, shard, from, to);
  if (move.kind != MoveKind::all_reduce) return regroup(meeting, shard, move, from, to);
  bytes_received_ += elements_received_in_all_reduce(meeting.group, meeting.position, shard.elements()) *
                     size_of(shard.type.dtype);
  return collectives_.all_reduce(meeting, shard, reduction_of(move, from));
}

}  // namespace dtplan::runtime::cpu
