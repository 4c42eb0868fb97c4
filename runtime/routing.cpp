#include "runtime/routing.h"

#include <algorithm>

#include "planner/base/text.h"
#include "planner/ops/exchanges/routing.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"
#include "runtime/host/copying.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime {
namespace {

constexpr int kBlockDim = prim::Route::kBlockDim;

/// The rows of `matrix` at `index`, in its shape, and zeros where it is negative.
Value rows_at(Value matrix, Value index) {
  Shape shape = index.shape();
  shape.push_back(matrix.size(1));
  if (matrix.size(0) == 0) return full(shape, 0, matrix.dtype());
  return where(unsqueeze(index >= 0, -1), take_along(matrix, 0, maximum(index, 0)), cast(0, matrix.dtype()));
}

/// The sums of `values` at each index in [0, size); those at a negative index are left out.
Value sums_at(Value index, Value values, int64_t size) {
  const Value sums = scatter_combined({size + 1}, {prim::kIndexed}, {index + 1},
                                      broadcast_to(values, index.shape()), {Reduction::sum});
  return slice(sums, 0, 1, size + 1);
}

Value as_matrix(Value x) {
  return reshape(x, {element_count(Shape(x.shape().begin(), x.shape().end() - 1)), x.size(-1)});
}

/// Runs what `write` traces.
template <class Write>
std::vector<Array> traced(const LocalRun& run_locally, std::vector<Array> operands, Write&& write) {
  std::vector<TensorType> types;
  for (const Array& operand : operands) types.push_back(operand.type);
  Trace trace(types);
  const Body body = trace.finish(write(trace.inputs()));
  return run_locally(body, std::move(operands));
}

class RouteRun {
 public:
  RouteRun(const Launch& launch, Backend& backend, const LocalRun& run_locally)
      : launch_(launch),
        backend_(backend),
        run_locally_(run_locally),
        combines_(launch.equation.as<prim::Route>()->combines),
        bins_region_(combines_ ? launch.regions[0] : launch.result),
        result_(launch.result.shape()),
        groups_(result_[0]),
        blocks_(bins_region_.whole[kBlockDim]),
        bins_a_block_(bins_region_.whole[2]),
        capacity_(bins_region_.whole[3]) {}

  /// This rank has all the blocks.
  Array locally() const {
    return traced(
        run_locally_, {launch_.operands[0], launch_.operands[1]}, [&](const std::vector<Value>& in) {
          const int64_t places = blocks_ * bins_a_block_ * capacity_;
          const Value slot = where(in[1] >= 0, iota_along(in[1].shape(), 0) * places + in[1], -1);
          const Value flat = reshape(slot, {slot.elements()});
          const Value source = combines_ ? flat : sums_at(flat, iota(flat.size(0)) + 1, groups_ * places) - 1;
          return std::vector{reshape(rows_at(as_matrix(in[0]), source), result_)};
        })[0];
  }

  Array across(AxisSet axes) {
    find_members(axes);
    const Array& data = launch_.operands[0];
    const RowExchange exchange{combines_,
                               fmt::format("{} over {}", combines_ ? "combine" : "dispatch",
                                           join(launch_.result.mesh.names(axes), ", ")),
                               group_,
                               member_index(group_, launch_.result.rank),
                               groups_ * max_bins_,
                               capacity_,
                               launch_.operands[1].elements(),
                               result_.back() * size_of(data.type.dtype)};
    const std::vector<Array> leaving =
        traced(run_locally_,
               {data, launch_.operands[1], launch_.operands[2], on_device(owners_), on_device(first_bins_)},
               [&](const std::vector<Value>& in) { return pack(in[0], in[1], in[2], in[3], in[4]); });
    const Array arrived = backend_.exchange_rows(exchange, leaving[0], leaving[1]);
    return traced(run_locally_, {arrived, leaving[2]},
                  [&](const std::vector<Value>& in) { return std::vector{unpack(in[0], in[1])}; })[0];
  }

 private:
  Array on_device(const Indices& numbers) const {
    return backend_.upload(array_of({{std::ssize(numbers)}, DType::int64}, numbers));
  }

  /// Each member holds consecutive blocks, but not as many as the others, perhaps, and not in rank order.
  void find_members(AxisSet axes) {
    const auto held = [&](int rank) { return bins_region_.on_rank(rank).indices(kBlockDim); };
    group_ = bins_region_.mesh.group(bins_region_.rank, axes);
    std::ranges::stable_sort(group_, {}, held);
    owners_.resize(blocks_);
    first_bins_.resize(blocks_);
    for (int member = 0; member < count(group_); ++member) {
      const Indices blocks = held(group_[member]);
      max_bins_ = std::max(max_bins_, count(blocks) * bins_a_block_);
      for (const int64_t block : blocks) {
        owners_[block] = member;
        first_bins_[block] = (block - blocks[0]) * bins_a_block_;
      }
    }
    const Indices mine = held(bins_region_.rank);
    first_own_bin_ = mine.empty() ? 0 : mine[0] * bins_a_block_;
    own_bins_ = count(mine) * bins_a_block_;
  }

  /// The rows to send, the table, and what unpack() needs.
  std::vector<Value> pack(Value data, Value slots, Value counts, Value owners, Value first_bins) const {
    const int64_t members = count(group_), bins = groups_ * max_bins_;
    const Value bin = maximum(slots, 0) / std::max<int64_t>(capacity_, 1), block = bin / bins_a_block_;
    const Value routed = take_along(owners, 0, block) * bins + iota_along(slots.shape(), 0) * max_bins_ +
                         take_along(first_bins, 0, block) + bin % bins_a_block_;
    const Value chunk = reshape(where(slots >= 0, routed, -1), {slots.elements()});
    const Value packed = sums_at(chunk, cast(1, DType::int64), members * bins);
    // In each bin, this rank's rows follow those of the blocks before its own.
    const Value is_earlier = unsqueeze(iota(blocks_), 1) < first_own_bin_ / bins_a_block_;
    const Value before =
        gather(sum(where(is_earlier, counts, 0), {kBlockDim}), {0, prim::kIndexed}, {bin}, bin.shape());
    const Value in_chunk = reshape(slots - bin * capacity_ - before, chunk.shape());
    const Value position =
        where(chunk >= 0, take_along(starts_of(packed), 0, maximum(chunk, 0)) + in_chunk, -1);

    const Value for_here = slice(counts, 2, first_own_bin_, first_own_bin_ + own_bins_);
    const Value by_sender = scatter_combined({groups_, own_bins_, members}, {0, 2, prim::kIndexed},
                                             {unsqueeze(owners, 1)}, for_here, {Reduction::sum});
    const Value binned = reshape(pad(by_sender, 1, 0, max_bins_ - own_bins_, 0), {bins, members});
    const Value offsets = unsqueeze(iota(bins) * capacity_, 1) + starts_of(binned);
    const auto line = [&](Value x) { return reshape(x, {1, bins * members}); };
    const Value table = concat({line(packed), line(binned), line(offsets)}, 0);
    if (!combines_) {
      const Value source = sums_at(position, iota(position.size(0)), position.size(0));
      return {take_along(as_matrix(data), 0, source), table, sum(by_sender, {2})};
    }
    const Value own = reshape(data, {groups_, own_bins_, capacity_, data.size(-1)});
    return {as_matrix(pad(own, 1, 0, max_bins_ - own_bins_, 0)), table, position};
  }

  /// `guide` has each row's place among those that came back, or else how many rows each bin was sent.
  Value unpack(Value arrived, Value guide) const {
    if (combines_) return reshape(rows_at(arrived, guide), result_);
    const Value own =
        slice(reshape(arrived, {groups_, max_bins_, capacity_, result_.back()}), 1, 0, own_bins_);
    const Value is_filled = iota_along(own.shape(), 2) < reshape(guide, {groups_, own_bins_, 1, 1});
    return reshape(where(is_filled, own, cast(0, own.dtype())), result_);
  }

  const Launch& launch_;
  Backend& backend_;
  const LocalRun& run_locally_;
  bool combines_;
  const Region& bins_region_;
  Shape result_;
  int64_t groups_, blocks_, bins_a_block_, capacity_;
  Group group_;
  Indices owners_, first_bins_;  ///< By block: the member that holds it, and where among that one's bins.
  int64_t max_bins_ = 0, first_own_bin_ = 0, own_bins_ = 0;  ///< Of one group.
};

/// See reshard_ragged().
class NonzeroExchange {
 public:
  NonzeroExchange(const Move& move, const Region& from, const Region& to, Backend& backend,
                  const LocalRun& run_locally)
      : move_(move),
        from_(from),
        to_(to),
        backend_(backend),
        run_locally_(run_locally),
        group_(from.mesh.group(from.rank, move.axes)) {}

  Array run(const Array& shard) {
    const Array is_used = traced(run_locally_, {shard}, [](const std::vector<Value>& in) {
      return std::vector{sum(cast(~equal(as_rows(in[0]), 0), DType::int32), {1}) > 0};
    })[0];
    const Shape all_rows = {from_.whole[0]};
    const Array will_be_used =
        backend_.redistribute(is_used, move_, {all_rows, from_.placement, from_.mesh, from_.rank},
                              {all_rows, to_.placement, to_.mesh, to_.rank});

    const int64_t rows = shard.shape()[0], members = count(group_);
    const std::vector<Array> packed =
        traced(run_locally_, {shard, is_used, will_be_used, by_member(from_, to_), by_member(to_, from_)},
               [&](const std::vector<Value>& in) {
                 const Side leaving(in[1], in[3], members), arriving(in[2], in[4], members);
                 const Value table = concat({leaving.sizes, arriving.sizes, starts_of(arriving.sizes)}, 0);
                 return std::vector{take_along(as_rows(in[0]), 0, sums_at(leaving.places, iota(rows), rows)),
                                    reshape(table, {3, members}), arriving.places};
               });
    const RowExchange exchange{
        false, to_string(move_, from_.mesh), group_, member_index(group_, from_.rank), 1, rows,
        rows,  shard.type.bytes() / rows};
    return traced(run_locally_, {backend_.exchange_rows(exchange, packed[0], packed[1]), packed[2]},
                  [&](const std::vector<Value>& in) {
                    return std::vector{reshape(rows_at(in[0], in[1]), to_.shape())};
                  })[0];
  }

 private:
  /// One end of the exchange, whose buffer has the used rows of each member in turn.
  struct Side {
    /// `listed` is from by_member().
    Side(Value is_used, Value listed, int64_t members) : sizes(listed), places(listed) {
      const Value row = select(listed, 0, 0), used = cast(take_along(is_used, 0, row), DType::int64);
      sizes = sums_at(select(listed, 0, 1), used, members);
      places = sums_at(row, used * scan(used, {Reduction::sum}, 0), row.size(0)) - 1;
    }
    Value sizes;
    Value places;  ///< By row of the shard; -1 if it is not used.
  };

  static Value as_rows(Value x) { return reshape(x, {x.size(0), -1}); }

  /// The rows of `mine`, in the order of the members that hold them under `theirs`, above those members.
  Array by_member(const Region& mine, const Region& theirs) const {
    Indices rows, members;
    for (int member = 0; member < count(group_); ++member) {
      const Indices shared = overlap(mine, theirs.on_rank(group_[member]))[0];
      rows.insert(rows.end(), shared.begin(), shared.end());
      members.resize(rows.size(), member);
    }
    rows.insert(rows.end(), members.begin(), members.end());
    return backend_.upload(array_of({{2, std::ssize(members)}, DType::int64}, rows));
  }

  const Move& move_;
  const Region &from_, &to_;
  Backend& backend_;
  const LocalRun& run_locally_;
  Group group_;
};

}  // namespace

Array run_route(const Launch& launch, AxisSet axes, Backend& backend, const LocalRun& run_locally) {
  RouteRun route(launch, backend, run_locally);
  return axes == 0 ? route.locally() : route.across(axes);
}

Array reshard_ragged(const Array& shard, const Move& move, const Region& from, const Region& to,
                     Backend& backend, const LocalRun& run_locally) {
  const auto is_even = [](const Region& region) {
    return region.on_rank(0).shape()[0] *
               region.mesh.group_size(axes_of_kind(region.placement, AxisPlacement::shard)) ==
           region.whole[0];
  };
  if (move.kind != MoveKind::all_to_all || !is_even(from) || !is_even(to) || element_count(from.whole) == 0)
    return backend.redistribute(shard, move, from, to);
  return NonzeroExchange(move, from, to, backend, run_locally).run(shard);
}

}  // namespace dtplan::runtime
