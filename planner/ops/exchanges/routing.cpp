#include "planner/ops/exchanges/routing.h"

#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"

namespace dtplan {
namespace {

constexpr int kBlockDim = prim::Route::kBlockDim, kRowDim = 2;

Value count_by_bin(Value bin_of_row, int64_t bins) {
  return scatter_combined({bin_of_row.size(0), bin_of_row.size(kBlockDim), bins},
                          addressing_along(3, kRowDim), {maximum(bin_of_row, 0)},
                          cast(bin_of_row >= 0, DType::int64), {Reduction::sum});
}

}  // namespace

Value starts_of(Value sizes) { return scan(sizes, {Reduction::sum}, -1) - sizes; }

Value counts_from_all_shards(Value counts, int64_t dim) { return maximum(from_all_shards(counts, dim), 0); }

Routing::Routing(Value bin_of_row, int64_t bins, int64_t capacity)
    : bins_(bins),
      capacity_(capacity),
      own_counts_(count_by_bin(bin_of_row, bins)),
      all_counts_(counts_from_all_shards(own_counts_, kBlockDim)),
      slots_(bin_of_row),
      kept_counts_(all_counts_) {
  const Shape& shape = bin_of_row.shape();
  const Value bin = maximum(bin_of_row, 0);
  const Value through_block = scan(all_counts_, {Reduction::sum}, kBlockDim);
  const Value before_block = through_block - all_counts_;
  kept_counts_ = minimum(through_block, capacity) - minimum(before_block, capacity);

  // Sorted by bin, a block has its dropped rows first and then each bin's in order.
  const Value sorted_place =
      scatter_combined(shape, addressing_along(3, kRowDim), {argsort(bin_of_row, kRowDim, false)},
                       broadcast_to(iota(shape[kRowDim]), shape), {Reduction::sum});
  const Value dropped = shape[kRowDim] - sum(own_counts_, {kRowDim}, KeepDims::yes);
  const Value in_block = sorted_place - dropped - pick_along(starts_of(own_counts_), kRowDim, bin);
  const Value place = in_block + gather(before_block, {0, prim::kIndexed, prim::kIndexed},
                                        {iota_along(shape, kBlockDim), bin}, shape);
  slots_ = where((bin_of_row >= 0) & (place < capacity), bin * capacity + place, -1);
}

Value Routing::dispatch(Value rows) const {
  const int64_t blocks = rows.size(kBlockDim);
  const Shape shape = {rows.size(0), blocks, bins_ / blocks, capacity_, rows.size(-1)};
  check_shape(shape);
  return Value::emit(prim::Route{false}, {rows, slots_, kept_counts_}, {shape, rows.dtype()});
}

Value Routing::combine(Value bins) const {
  Shape shape = slots_.shape();
  shape.push_back(bins.size(-1));
  return Value::emit(prim::Route{true}, {bins, slots_, kept_counts_}, {shape, bins.dtype()});
}

Value Routing::demand() const { return sum(all_counts_, {kBlockDim}); }

}  // namespace dtplan
