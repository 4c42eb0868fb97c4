#include <algorithm>

#include "planner/ops/stablehlo/families.h"

namespace dtplan::stablehlo {
namespace {

/// There is no primitive for an array of numbers, so it joins them one by one.
Value constant(const Call& c) {
  constexpr int kMostElements = 4096;
  const Shape shape = c.integers("shape");
  check_shape(shape);
  const std::vector<Value> numbers = c.values("value");
  if (numbers.size() == 1) return full(shape, numbers[0], c.dtype_or({}));
  require(count(numbers) == element_count(shape) && !numbers.empty() && count(numbers) <= kMostElements,
          "value must be one number, or one for each of at most {} elements", kMostElements);
  std::vector<Value> parts;
  for (const Value& number : numbers) parts.push_back(reshape(cast(number, c.dtype_or({})), {1}));
  return reshape(concat(parts, 0), shape);
}

Value broadcast_in_dim(const Call& c) {
  const Shape shape = c.integers("shape");
  check_shape(shape);
  const Dims dims = dims_of(c, "broadcast_dimensions", count(shape));
  const Value x = c["operand"];
  require(count(dims) == x.rank(), "broadcast_dimensions must have {} entries", x.rank());
  Dims order = all_dims(x.rank());
  std::ranges::sort(order, {}, [&](int64_t dim) { return dims[dim]; });
  Shape aligned(shape.size(), 1);
  for (int dim = 0; dim < x.rank(); ++dim) aligned[dims[dim]] = x.size(dim);
  return broadcast_to(reshape(permute(x, order), aligned), shape);
}

Value sliced(const Call& c) {
  Value x = c["operand"];
  const Dims starts = list_of(c, "start_indices", x.rank()), limits = list_of(c, "limit_indices", x.rank());
  const Dims strides = list_of(c, "strides", x.rank(), 1);
  for (int dim = 0; dim < x.rank(); ++dim) {
    require(starts[dim] >= 0 && starts[dim] <= limits[dim] && limits[dim] <= x.size(dim),
            "{}:{} is not within a dim of {}", starts[dim], limits[dim], x.size(dim));
    x = slice(x, dim, starts[dim], limits[dim], strides[dim]);
  }
  return x;
}

Value padded_all(const Call& c) {
  Value x = c["operand"];
  const Dims low = list_of(c, "edge_padding_low", x.rank()), high = list_of(c, "edge_padding_high", x.rank());
  const Dims interior = list_of(c, "interior_padding", x.rank(), 0);
  for (int dim = 0; dim < x.rank(); ++dim)
    x = padded(x, dim, low[dim], high[dim], interior[dim], c["padding_value"]);
  return x;
}

Value reversed(const Call& c) {
  Value x = c["operand"];
  for (const int64_t dim : dims_of(c, "dimensions", x.rank())) {
    Trace::keep_whole(x, dim);
    x = flip(x, dim);
  }
  return x;
}

}  // namespace

void define_shaping(Registry& r) {
  r.define("stablehlo::constant(Scalar[] value, int[] shape, ScalarType dtype)", constant);
  r.define("stablehlo::iota(int[] shape, int iota_dimension, ScalarType dtype)", [](const Call& c) {
    const Shape shape = c.integers("shape");
    check_shape(shape);
    return broadcast_to(cast(iota_along(shape, c.integer("iota_dimension")), c.dtype_or({})), shape);
  });
  r.define("stablehlo::broadcast_in_dim(Tensor operand, int[] shape, int[] broadcast_dimensions)",
           broadcast_in_dim);
  r.define("stablehlo::reshape(Tensor operand, int[] shape)",
           [](const Call& c) { return reshape(c["operand"], c.integers("shape")); });
  r.define("stablehlo::transpose(Tensor operand, int[] permutation)",
           [](const Call& c) { return permute(c["operand"], c.integers("permutation")); });
  r.define("stablehlo::slice(Tensor operand, int[] start_indices, int[] limit_indices, int[]? strides)",
           sliced);
  r.define("stablehlo::concatenate(Tensor[] inputs, int dimension)", {OpKind::cat},
           [](const Call& c) { return concat(c.values("inputs"), c.integer("dimension")); });
  r.define(
      "stablehlo::pad(Tensor operand, Tensor padding_value, int[] edge_padding_low, int[] edge_padding_high, "
      "int[]? interior_padding)",
      padded_all);
  r.define("stablehlo::reverse(Tensor operand, int[] dimensions)", reversed);
  r.define("stablehlo::optimization_barrier(Tensor operand)", [](const Call& c) { return c["operand"]; });
}

}  // namespace dtplan::stablehlo
