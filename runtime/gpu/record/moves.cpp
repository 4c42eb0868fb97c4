#include "runtime/gpu/record/moves.h"

#include <algorithm>
#include <bit>

namespace dtplan::runtime::gpu {
namespace {

using Stretches = std::vector<Stretch>;

/// Parts of a shard, one a member, packed end to end.
class Pieces {
 public:
  Pieces(const std::vector<Overlap>& overlaps, DType dtype) : dtype_(dtype) {
    for (const Overlap& overlap : overlaps) {
      const int64_t size = element_count(overlap.shape);
      stretches_.push_back({elements_ * size_of(dtype), size * size_of(dtype)});
      for (const Patch& patch : overlap.patches) patches_.emplace_back(patch).packed_offset += elements_;
      elements_ += size;
    }
    merge_patches();
  }

  const Stretches& stretches() const { return stretches_; }
  TensorType packed_type() const { return {{elements_}, dtype_}; }
  bool are_even() const {
    return std::ranges::count(stretches_, stretches_[0].bytes, &Stretch::bytes) == count(stretches_);
  }

  /// Whether the shard's memory begins with the packed pieces already.
  bool lie_packed() const {
    return std::ranges::all_of(patches_, [](const Patch& patch) {
      for (size_t level = 0; level < patch.counts.size(); ++level) {
        if (patch.counts[level] > 1 && patch.shard_strides[level] != patch.packed_strides[level])
          return false;
      }
      return patch.shard_offset == patch.packed_offset;
    });
  }

  Lazy copy_from(Recorder& recorder, const Lazy& shard) const {
    Lazy packed = recorder.new_tensor(packed_type());
    for (const Patch& patch : patches_)
      recorder.assign({in_shard(shard, patch), where_is(in_packed(packed, patch))});
    return packed;
  }

  Lazy pack(Recorder& recorder, const Lazy& shard) const {
    return lie_packed() ? stored_at(where_is(shard).place, packed_type(), {1}) : copy_from(recorder, shard);
  }

  Lazy unpack(Recorder& recorder, const Lazy& packed, const Shape& shape) const {
    if (lie_packed()) return reshape(packed, shape);
    Lazy shard = recorder.new_tensor({shape, dtype_});
    for (const Patch& patch : patches_)
      recorder.assign({in_packed(packed, patch), where_is(in_shard(shard, patch))});
    return shard;
  }

 private:
  Lazy view(const Lazy& tensor, const Shape& counts, int64_t offset, const Shape& strides) const {
    const Place& place = where_is(tensor).place;
    return stored_at({place.buffer, place.offset + offset * size_of(dtype_)}, {counts, dtype_}, strides);
  }
  Lazy in_shard(const Lazy& shard, const Patch& patch) const {
    return view(shard, patch.counts, patch.shard_offset, patch.shard_strides);
  }
  Lazy in_packed(const Lazy& packed, const Patch& patch) const {
    return view(packed, patch.counts, patch.packed_offset, patch.packed_strides);
  }

  /// Even shards give each member the same patch at regular strides, which one kernel can copy.
  void merge_patches() {
    if (patches_.size() < 2) return;
    Patch all = patches_[0];
    const int64_t size = element_count(all.counts);
    std::vector<int64_t> starts;
    for (const Patch& patch : patches_) {
      if (patch.counts != all.counts || patch.shard_strides != all.shard_strides ||
          patch.packed_strides != all.packed_strides || patch.packed_offset != count(starts) * size)
        return;
      starts.push_back(patch.shard_offset);
    }
    const std::optional<Lattice> members = as_lattice(starts);
    if (!members) return;
    Shape steps = strides_of(members->counts);
    for (int64_t& step : steps) step *= size;
    all.counts.insert(all.counts.begin(), members->counts.begin(), members->counts.end());
    all.shard_strides.insert(all.shard_strides.begin(), members->strides.begin(), members->strides.end());
    all.packed_strides.insert(all.packed_strides.begin(), steps.begin(), steps.end());
    patches_ = {all};
  }

  DType dtype_;
  int64_t elements_ = 0;
  Stretches stretches_;
  std::vector<Patch> patches_;
};

/// NCCL's other reductions lose NaNs or round each partial result, and it lacks some dtypes.
bool is_plain_sum(const Reduction& reduction, DType dtype) {
  return reduction.kind == Reduction::sum && size_of(dtype) >= (is_floating(dtype) ? 2 : 4);
}

class GroupMove {
 public:
  GroupMove(Recorder& recorder, DType dtype, const Move& move, const Region& from, const Region& to)
      : recorder_(recorder),
        dtype_(dtype),
        from_(from),
        to_(to),
        group_(from.mesh.group(from.rank, move.axes)),
        member_(member_index(group_, from.rank)),
        reduction_(from.placement[std::countr_zero(move.axes)].reduction),
        result_{to.shape(), dtype} {}

  Lazy all_gather(const Lazy& shard) const {
    const Pieces arriving = pieces(to_, strides_of(result_.shape), from_);
    const Lazy packed =
        run(arriving.are_even() ? Collective::all_gather : Collective::exchange, recorder_.dense(shard),
            to_all(shard->type.bytes()), arriving.packed_type(), arriving.stretches());
    return arriving.unpack(recorder_, packed, result_.shape);
  }

  Lazy all_to_all(const Lazy& shard) const {
    const Pieces leaving = pieces(from_, where_is(shard).strides, to_);
    const Pieces arriving = pieces(to_, strides_of(result_.shape), from_);
    const Lazy packed = run(Collective::exchange, leaving.pack(recorder_, shard), leaving.stretches(),
                            arriving.packed_type(), arriving.stretches());
    return arriving.unpack(recorder_, packed, result_.shape);
  }

  Lazy reduce_scatter(const Lazy& shard) const {
    const Pieces leaving = pieces(from_, where_is(shard).strides, to_);
    const Lazy packed = leaving.pack(recorder_, shard);
    if (leaving.are_even() && is_plain_sum(reduction_, dtype_))
      return run(Collective::reduce_scatter, packed, leaving.stretches(), result_, to_all(result_.bytes()));
    return reshape(combine_here(packed, leaving.stretches()), result_.shape);
  }

  /// A plain sum is the transport's all-reduce. For any other reduction, each member reduces one stretch and
  /// sends it to the rest, so all end with the same bits.
  Lazy all_reduce(const Lazy& shard) const {
    const Lazy input = recorder_.dense(shard);
    const Stretches whole = to_all(result_.bytes());
    if (is_plain_sum(reduction_, dtype_)) return run(Collective::all_reduce, input, whole, result_, whole);
    const auto start = [&](int member) {
      return share_start(group_, member, shard->elements()) * size_of(dtype_);
    };
    Stretches shares;
    for (int member = 0; member < count(group_); ++member)
      shares.push_back({start(member), start(member + 1) - start(member)});
    return run(Collective::exchange, combine_here(input, shares), to_all(shares[member_].bytes), result_,
               shares);
  }

  Lazy broadcast(const Lazy& shard) const {
    const auto holds = [&](int rank) { return takes_part(from_.placement, from_.mesh, rank); };
    const auto root = static_cast<int>(std::ranges::find_if(group_, holds) - group_.begin());
    Stretches arriving = to_all(0);
    arriving[root].bytes = result_.bytes();
    const Lazy input = root == member_ ? recorder_.dense(shard) : recorder_.new_tensor({{0}, dtype_});
    return run(Collective::broadcast, input, to_all(input->type.bytes()), result_, arriving, root);
  }

 private:
  Stretches to_all(int64_t bytes) const { return Stretches(group_.size(), {0, bytes}); }

  /// What this rank's `mine` shares with each member's `theirs`.
  Pieces pieces(const Region& mine, const Shape& strides, const Region& theirs) const {
    std::vector<Overlap> overlaps;
    for (const int rank : group_) overlaps.push_back(overlap_of(mine, strides, theirs.on_rank(rank)));
    return {overlaps, dtype_};
  }

  Lazy run(Collective::Kind kind, const Lazy& input, const Stretches& sends, const TensorType& type,
           const Stretches& receives, int root = 0) const {
    Lazy output = recorder_.new_tensor(type);
    recorder_.add(CollectiveBatch{{kind, group_, member_, dtype_, sends, receives, root}}, {input}, {output});
    return output;
  }

  /// Sends each member its stretch, and reduces those that arrive.
  Lazy combine_here(const Lazy& input, const Stretches& sends) const {
    const int64_t bytes = sends[member_].bytes;
    Stretches receives;
    for (int member = 0; member < count(group_); ++member) receives.push_back({member * bytes, bytes});
    const TensorType parts{{count(group_), bytes / size_of(dtype_)}, dtype_};
    return recorder_.dense(reduce(run(Collective::exchange, input, sends, parts, receives), reduction_, {0}));
  }

  Recorder& recorder_;
  DType dtype_;
  const Region& from_;
  const Region& to_;
  Group group_;
  int member_;
  Reduction reduction_;
  TensorType result_;
};

}  // namespace

Lazy move_locally(Recorder& recorder, const Lazy& shard, AxisSet axes, const Region& from, const Region& to) {
  const DType dtype = shard->type.dtype;
  Lazy result = shard;
  if (to.shape() != shard->shape()) {
    recorder.store({shard});
    const Pieces kept({overlap_of(from, where_is(shard).strides, to)}, dtype);
    result = reshape(kept.copy_from(recorder, shard), to.shape());
  }
  for (int axis = 0; axis < count(to.placement); ++axis) {
    const AxisPlacement& entry = to.placement[axis];
    if (!has_axis(axes, axis) || !entry.is_partial()) continue;
    const Reduction::Kind kind = entry.reduction.kind;
    if (from.placement[axis].is_partial()) {
      const DType wide = number_type(dtype);
      result = cast(map(kind == Reduction::avg ? prim::Function::mul : prim::Function::div,
                        {cast(result, wide), integer(to.mesh.size(axis), wide)}),
                    dtype);
    } else if (to.mesh.coordinate(to.rank, axis) > 0 && kind != Reduction::avg && kind != Reduction::max &&
               kind != Reduction::min) {
      result = broadcast(identity_of(entry.reduction, dtype), result->shape());
    }
  }
  return result;
}

Lazy move_across(Recorder& recorder, const Lazy& shard, DType dtype, const Move& move, const Region& from,
                 const Region& to) {
  const GroupMove group(recorder, dtype, move, from, to);
  switch (move.kind) {
    case MoveKind::all_gather:
      return group.all_gather(shard);
    case MoveKind::reduce_scatter:
      return group.reduce_scatter(shard);
    case MoveKind::all_reduce:
      return group.all_reduce(shard);
    case MoveKind::broadcast:
      return group.broadcast(shard);
    default:
      return group.all_to_all(shard);
  }
}

}  // namespace dtplan::runtime::gpu
