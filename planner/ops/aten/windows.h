#pragma once

#include "planner/ops/aten/families.h"
#include "planner/ops/tracing/elementwise.h"

/// What convolution, pooling and upsampling share: each output position reads a few input positions.
namespace dtplan::aten {

/// One value for each of `dims` spatial dims. A lone value stands for all, and an empty list for `otherwise`.
Shape per_dim(const Call& call, std::string_view name, int dims, const Shape& otherwise = {});

/// Along one dim: the input positions that each output reads, and their weights. Both are [outputs, taps].
/// A tap whose weight is 0 may lie outside the input.
struct Taps {
  Value positions, weights;
};

/// The weighted sums along the last `taps.size()` dims of `x`.
Value resample(Value x, const std::vector<Taps>& taps);

/// The windows of the last `positions.size()` dims, as [..., outputs..., taps...]. Each of `positions` ends
/// in those dims too, or broadcasts to them.
Value windows_of(Value x, const std::vector<Value>& positions);

/// [outputs, taps] for spatial dim `dim` of `dims`, as [outputs..., taps...] with size 1 in the others'
/// places.
Value among_dims(Value per_tap, int dim, int dims);

/// [outputs, taps]: output * stride + tap * dilation - padding.
Value sliding_positions(int64_t outputs, int64_t taps, int64_t stride, int64_t dilation, int64_t padding);

/// sin(x) / x, and 1 at 0.
inline Value sine_over(Value x) { return where(equal(x, 0), 1, apply(prim::Function::sin, x) / x); }

/// Keys' cubic convolution kernel, with its free parameter `a`.
inline Value cubic_weight(Value distance, double a) {
  const Value x = abs(distance);
  return where(x <= 1, (x * (a + 2) - (a + 3)) * x * x + 1, where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0));
}

/// Folds positions back into [low, high], as between two mirrors.
inline Value reflected(Value position, Value low, Value high) {
  const Value period = (high - low) * 2;
  const Value folded = abs(position - low) % period;
  return where(period > 0, where(folded * 2 <= period, folded, period - folded) + low, low);
}

}  // namespace dtplan::aten
