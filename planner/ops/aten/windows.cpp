#include "planner/ops/aten/windows.h"

#include <numeric>

namespace dtplan::aten {

Shape per_dim(const Call& call, std::string_view name, int dims, const Shape& otherwise) {
  Shape values = call.has(name) ? call.integers(name) : Shape{};
  if (values.empty()) values = otherwise;
  if (values.size() == 1) values.resize(dims, values[0]);
  require(count(values) == dims, "{} must have {} entries, not {}", name, dims, values.size());
  for (const int64_t value : values)
    require(value >= 0 && value < INT32_MAX, "{} cannot be {}", name, to_string(values));
  return values;
}

Value resample(Value x, const std::vector<Taps>& taps) {
  require(x.rank() >= count(taps), "shape {} has too few dims", to_string(x.shape()));
  const DType dtype = x.dtype();
  x = cast(x, floating_type(compute_type(dtype)));
  for (int spatial = 0; spatial < count(taps); ++spatial) {
    const int dim = x.rank() - count(taps) + spatial;
    const auto& [positions, weights] = taps[spatial];
    Trace::keep_whole(x, dim);
    const Value read = take_along(x, dim, minimum(maximum(positions, 0), x.size(dim) - 1));
    Trace::keep_whole(read, dim + 1);
    Shape aligned = weights.shape();
    aligned.resize(read.rank() - dim, 1);
    const Value scale = reshape(cast(weights, x.dtype()), aligned);
    x = sum(where(equal(scale, 0), 0, read) * scale, {dim + 1});
  }
  return cast(x, dtype);
}

Value windows_of(Value x, const std::vector<Value>& positions) {
  const int dims = count(positions);
  const int leading = x.rank() - dims;
  require(leading >= 0, "shape {} has too few dims", to_string(x.shape()));
  Shape shape = x.shape();
  shape.resize(leading);
  shape.resize(leading + 2 * dims, 1);
  std::vector<int> addressing(x.rank(), prim::kIndexed);
  std::iota(addressing.begin(), addressing.begin() + leading, 0);
  for (const Value& position : positions) shape = broadcast_shapes(shape, position.shape());
  const Value windows = gather(x, addressing, positions, shape);
  // A kernel needs each window whole, wherever in the input it lies.
  for (int dim = 1; dim <= dims; ++dim) {
    Trace::keep_whole(x, -dim);
    Trace::keep_whole(windows, -dim);
  }
  return windows;
}

Value among_dims(Value per_tap, int dim, int dims) {
  Shape shape(per_tap.shape().begin(), per_tap.shape().end() - 2);
  const size_t first = shape.size();
  shape.resize(first + 2 * static_cast<size_t>(dims), 1);
  shape[first + dim] = per_tap.size(-2);
  shape[first + dims + dim] = per_tap.size(-1);
  return reshape(per_tap, shape);
}

Value sliding_positions(int64_t outputs, int64_t taps, int64_t stride, int64_t dilation, int64_t padding) {
  return unsqueeze(iota(outputs), 1) * stride + iota(taps) * dilation - padding;
}

}  // namespace dtplan::aten
