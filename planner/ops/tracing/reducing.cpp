#include "planner/ops/tracing/reducing.h"

#include <algorithm>

#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan {
namespace {

/// Backends compare in int64.
void check_has_order(Value x) {
  if (x.dtype() == DType::uint64)
    throw InputError("uint64 cannot be sorted or searched; cast it to int64 first");
}

bool picks_extreme(Reduction reduction) {
  return reduction.kind == Reduction::max || reduction.kind == Reduction::min;
}

}  // namespace

Value reduce(Value x, Reduction reduction, const Dims& dims, KeepDims keep) {
  if (x.dtype() == DType::boolean && reduction.kind == Reduction::sum) reduction.kind = Reduction::max;
  if (picks_extreme(reduction)) check_has_order(x);
  const std::vector<int> reduced = wrap_dims(dims, x.rank());
  Shape shape;
  Shape kept = x.shape();
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (std::ranges::binary_search(reduced, dim)) {
      kept[dim] = 1;
    } else {
      shape.push_back(kept[dim]);
    }
  }
  const Value result = Value::emit(prim::Reduce{reduction, reduced}, {x}, {shape, x.dtype()});
  return keep == KeepDims::yes ? reshape(result, kept) : result;
}

Value sum(Value x, const Dims& dims, KeepDims keep) { return reduce(x, {Reduction::sum}, dims, keep); }
Value amax(Value x, const Dims& dims, KeepDims keep) { return reduce(x, {Reduction::max}, dims, keep); }
Value amin(Value x, const Dims& dims, KeepDims keep) { return reduce(x, {Reduction::min}, dims, keep); }

Value mean(Value x, const Dims& dims, KeepDims keep) {
  return sum(x, dims, keep) / static_cast<double>(reduced_count(x, dims));
}

Value logsumexp(Value x, const Dims& dims) {
  const Value peak = amax(x, dims, KeepDims::yes);
  const Value shift = detached(where(abs(peak) < kInfinity, peak, 0));  // Keeps exp from overflowing.
  const Value total = sum(exp(x - shift), dims, KeepDims::yes);
  const Value is_empty = equal(total, 0);  // Kept out of the log, whose gradient would be NaN.
  return where(is_empty, -kInfinity, log(where(is_empty, 1, total)) + shift);
}

std::pair<Value, Value> first_extreme(Value x, Reduction::Kind kind, const Dims& dims) {
  const Value best = reduce(x, {kind}, dims, KeepDims::yes);
  Value position = 0;
  for (const int dim : wrap_dims(dims, x.rank()))
    position = position * x.size(dim) + iota_along(x.shape(), dim);
  return {best, amin(where(equal(x, best) | is_nan(x), position, INT64_MAX), dims, KeepDims::yes)};
}

Value sum_to(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const int added = x.rank() - count(shape);
  Dims dims;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim < added || shape[dim - added] != x.size(dim)) dims.push_back(dim);
  }
  return reshape(sum(x, dims), shape);
}

Value scan(Value x, Reduction reduction, int64_t dim) {
  if (picks_extreme(reduction)) check_has_order(x);
  const int along = wrap_dim(dim, x.rank());
  return x.rank() == 0 ? copy(x) : Value::emit(prim::Scan{reduction, along}, {x}, x.type());
}

Value argsort(Value x, int64_t dim, bool descending) {
  check_has_order(x);
  return Value::emit(prim::Sort{wrap_dim(dim, x.rank()), descending}, {x}, {x.shape(), DType::int64});
}

int64_t reduced_count(Value x, const Dims& dims) {
  int64_t elements = 1;
  for (const int dim : wrap_dims(dims, x.rank())) elements *= x.size(dim);
  return elements;
}

}  // namespace dtplan
