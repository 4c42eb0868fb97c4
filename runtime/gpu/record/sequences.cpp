#include <numeric>

#include "runtime/gpu/record/primitives.h"

namespace dtplan::runtime::gpu {
namespace {

using prim::Function;

/// The order that swaps `dim` with the last, and so undoes itself.
std::vector<int> with_last(int dim, int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[dim], order.back());
  return order;
}

/// Integers in the order of the numbers, with the two zeros equal and NaN the greatest.
Lazy sort_keys(const Lazy& x) {
  if (!is_floating(x->type.dtype)) return cast(x, DType::int64);
  const Lazy wide = map(Function::add, {cast(x, DType::float64), real(0, DType::float64)});
  const Lazy bits = make({prim::Bitcast{}, {x->shape(), DType::int64}, {wide}});
  const Lazy greatest = integer(INT64_MAX);
  const Lazy ordered = map(Function::where, {map(Function::lt, {bits, integer(0)}),
                                             map(Function::bitwise_xor, {bits, greatest}), bits});
  return map(Function::where, {map(Function::eq, {wide, wide}), ordered, greatest});
}

}  // namespace

/// Each part's kernel writes straight into its stretch of the result.
Lazy concat(Recorder& recorder, const std::vector<Lazy>& parts, int dim) {
  TensorType type = parts[0]->type;
  type.shape[dim] = 0;
  for (const Lazy& part : parts) type.shape[dim] += part->shape()[dim];
  return deferred(type, [&recorder, parts, dim, type] {
    Lazy result = recorder.new_tensor(type);
    int64_t filled = 0;
    for (const Lazy& part : parts) {
      recorder.assign({part, where_is(slice(result, dim, filled, part->shape()[dim]))});
      filled += part->shape()[dim];
    }
    return result;
  });
}

Lazy scan(Recorder& recorder, const prim::Scan& how, const Lazy& x) {
  const std::vector<int> order = with_last(how.dim, x->type.rank());
  const Lazy rows = cast(transpose(x, order), is_floating(x->type.dtype) ? DType::float64 : DType::int64);
  const Lazy scanned = deferred(rows->type, [&recorder, rows, kind = how.reduction.kind] {
    const int64_t length = rows->shape().back();
    Lazy result = recorder.new_tensor(rows->type);
    recorder.run(RowScan{rows->type.dtype, kind, rows->elements() / length, length}, {recorder.dense(rows)},
                 {result});
    return result;
  });
  return cast(transpose(scanned, order), x->type.dtype);
}

/// One sort of (row, key, position) does all rows at once, and is stable.
Lazy argsort(Recorder& recorder, const prim::Sort& how, const Lazy& x) {
  const std::vector<int> order = with_last(how.dim, x->type.rank());
  Lazy keys = sort_keys(transpose(x, order));
  if (how.descending) keys = map(Function::bitwise_not, {keys});
  const Lazy positions = deferred(keys->type, [&recorder, keys] {
    const int64_t length = keys->shape().back();
    const Shape counts = {keys->elements() / length, length};
    const Lazy rows = sequence_along({0, counts, {1, 0}}, 0, 2);
    const Lazy columns = sequence_along({0, counts, {0, 1}}, 0, 2);
    const Lazy triples = recorder.dense(concat(recorder, {rows, reshape(keys, rows->shape()), columns}, 1));
    recorder.run(TripleSort{keys->elements()}, {}, {triples});
    return reshape(slice(triples, 1, 2, 1), keys->shape());
  });
  // A copy, since a view would keep the triples alive.
  return make({prim::Cast{}, {x->shape(), DType::int64}, {transpose(positions, order)}});
}

}  // namespace dtplan::runtime::gpu
