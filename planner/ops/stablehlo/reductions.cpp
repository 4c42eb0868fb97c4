#include "planner/ops/aten/windows.h"
#include "planner/ops/stablehlo/families.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan::stablehlo {
namespace {

/// The windows of reduce_window and select_and_scatter.
struct Windows {
  Windows(const Call& c, int rank)
      : sizes(list_of(c, "window_dimensions", rank)),
        strides(list_of(c, "window_strides", rank, 1)),
        base_dilations(list_of(c, "base_dilations", rank, 1)),
        dilations(list_of(c, "window_dilations", rank, 1)),
        padding(list_of(c, "padding", 2 * rank, 0)) {
    for (int dim = 0; dim < rank; ++dim)
      require(std::min({sizes[dim], strides[dim], dilations[dim]}) > 0,
              "a window's sizes and steps must be positive");
  }

  int64_t low(int dim) const { return padding[2 * static_cast<size_t>(dim)]; }
  int64_t high(int dim) const { return padding[2 * static_cast<size_t>(dim) + 1]; }
  bool is_dense(int dim) const {
    return strides[dim] == 1 && base_dilations[dim] == 1 && dilations[dim] == 1;
  }
  bool is_trivial(int dim) const {
    return is_dense(dim) && sizes[dim] == 1 && low(dim) == 0 && high(dim) == 0;
  }

  /// Each window along `dim`, whose elements lie along a new last dim.
  Value along(Value x, int dim, Value fill) const {
    Trace::keep_whole(x, dim);
    x = padded(x, dim, low(dim), high(dim), base_dilations[dim] - 1, fill);
    const int64_t room = x.size(dim) - checked_mul(sizes[dim] - 1, dilations[dim]);
    const int64_t outputs = ceil_div(std::max<int64_t>(0, room), strides[dim]);
    x = take_along(x, dim, aten::sliding_positions(outputs, sizes[dim], strides[dim], dilations[dim], 0));
    Trace::keep_whole(x, dim);
    Trace::keep_whole(x, dim + 1);
    return move_dim(x, dim + 1, -1);
  }

  Dims sizes, strides, base_dilations, dilations, padding;
};

/// A window as long as its dim, with all but one place of it padded on one side, is a cumulative sum.
Value reduce_window(const Call& c) {
  Value x = c["operand"];
  const Combiner combiner(c.text("combiner"), x.dtype());
  const Windows windows(c, x.rank());
  for (int dim = 0; dim < count(windows.sizes); ++dim) {
    if (windows.is_trivial(dim)) continue;
    const int64_t low = windows.low(dim), high = windows.high(dim);
    if (windows.is_dense(dim) && windows.sizes[dim] == x.size(dim) && low + high == x.size(dim) - 1 &&
        std::min(low, high) == 0) {
      Trace::keep_whole(x, dim);
      x = high == 0 ? scan(x, combiner.reduction, dim)
                    : flip(scan(flip(x, dim), combiner.reduction, dim), dim);
    } else {
      x = reduce(windows.along(x, dim, combiner.identity()), combiner.reduction, {-1});
    }
  }
  return combiner.joined(c["init_value"], x);
}

/// The adjoint of picking each window's first greatest or least element.
Value select_and_scatter(const Call& c) {
  const Value x = c["operand"];
  const Combiner select(c.text("select"), x.dtype());
  require(select.reduction.kind == Reduction::max || select.reduction.kind == Reduction::min,
          "select must be maximum or minimum");
  const Windows windows(c, x.rank());
  const auto flat_windows = [&](Value of, Value fill) {
    for (int dim = 0; dim < x.rank(); ++dim) of = windows.is_trivial(dim) ? of : windows.along(of, dim, fill);
    Shape shape(of.shape().begin(), of.shape().begin() + x.rank());
    shape.push_back(element_count(windows.sizes));
    return reshape(of, shape);
  };
  const Value seen = flat_windows(x, select.identity());
  const Value is_picked = equal(first_extreme(seen, select.reduction.kind, {-1}).second, iota(seen.size(-1)));
  const Value source = cast(c["source"], is_floating(x.dtype()) ? x.dtype() : DType::float64);
  require(unsqueeze(source, -1).shape() == amax(seen, {-1}, KeepDims::yes).shape(),
          "source must have an element for each window");
  const Value sums = adjoint(x.shape(), source,
                             [&](Value of) { return sum(where(is_picked, flat_windows(of, 0), 0), {-1}); });
  return Combiner("add", x.dtype()).joined(c["init_value"], cast(sums, x.dtype()));
}

/// With `indices`, also the least of those at which the extreme is, as in jnp.argmax.
Results reduced(const Call& c) {
  const Value x = c["operand"];
  const Combiner combiner(c.text("combiner"), x.dtype());
  const Dims dims = dims_of(c, "dimensions", x.rank());
  const Value kept = reduce(x, combiner.reduction, dims, KeepDims::yes);
  const Value result = combiner.joined(c["init_value"], squeeze(kept, dims));
  if (!c.has("indices")) return result;
  const Value last = Combiner("minimum", c["indices"].dtype()).identity();
  return {result, amin(where(equal(x, kept) | is_nan(x), c["indices"], last), dims)};
}

/// By the first `keys` inputs, as a dictionary would. Stable sorts from the last key on do that.
Results sorted(const Call& c) {
  std::vector<Value> inputs = c.values("inputs");
  const int64_t dim = c.integer("dimension"), keys = c.integer("keys");
  require(keys >= 1 && keys <= count(inputs), "keys must be from 1 to {}", inputs.size());
  for (int64_t key = keys - 1; key >= 0; --key) {
    const Value order = argsort(inputs[key], dim, c.flag("descending"));
    for (Value& input : inputs) {
      require(input.shape() == order.shape(), "its inputs differ in shape");
      Trace::keep_whole(input, dim);
      input = pick_along(input, dim, order);
    }
  }
  return inputs;
}

Results top_k(const Call& c) {
  const Value x = c["operand"];
  require(c.integer("k") >= 0 && c.integer("k") <= x.size(-1), "k must be from 0 to {}", x.size(-1));
  const Value order = slice(argsort(x, -1, true), -1, 0, c.integer("k"));
  Trace::keep_whole(order, -1);
  return {pick_along(x, -1, order), cast(order, DType::int32)};
}

}  // namespace

void define_reductions(Registry& r) {
  const std::string window =
      "int[] window_dimensions, int[]? window_strides, int[]? base_dilations, int[]? window_dilations, "
      "int[]? padding";
  r.define(
      "stablehlo::reduce(Tensor operand, Tensor? indices, Tensor init_value, int[] dimensions, str "
      "combiner='add')",
      reduced);
  r.define(
      fmt::format("stablehlo::reduce_window(Tensor operand, Tensor init_value, str combiner, {})", window),
      reduce_window);
  r.define(
      fmt::format(
          "stablehlo::select_and_scatter(Tensor operand, Tensor source, Tensor init_value, str select, {})",
          window),
      select_and_scatter);
  r.define("stablehlo::sort(Tensor[] inputs, int dimension, int keys=1, bool descending=False)", sorted);
  r.define("chlo::top_k(Tensor operand, int k)", top_k);
}

}  // namespace dtplan::stablehlo
