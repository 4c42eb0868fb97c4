#include <algorithm>
#include <cmath>
#include <numbers>

#include "planner/ops/aten/windows.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan::aten {
namespace {

enum class Filter { nearest, nearest_exact, linear, cubic, smooth_linear, smooth_cubic, smooth_lanczos };

Value smooth_weight(Filter filter, Value distance) {
  if (filter == Filter::smooth_linear) return maximum(1 - abs(distance), 0);
  if (filter == Filter::smooth_cubic) return cubic_weight(distance, -0.5);
  const auto sinc = [](Value x) { return sine_over(x * std::numbers::pi); };
  return where(abs(distance) < 3, sinc(distance) * sinc(distance / 3), 0);
}

/// When shrinking, the filter widens to cover every input.
Taps antialiased(Filter filter, Value output, int64_t size, double scale) {
  const double stretch = std::max(scale, 1.0);
  const double support = (static_cast<int>(filter) - static_cast<int>(Filter::smooth_linear) + 1) * stretch;
  const Value centre = (output + 0.5) * scale;
  const Value positions = maximum(cast(centre - support + 0.5, DType::int64), 0) +
                          iota(2 * static_cast<int64_t>(std::ceil(support)) + 1);
  const Value inside = positions < minimum(cast(centre + support + 0.5, DType::int64), size);
  const Value weights = where(inside, smooth_weight(filter, (positions - centre + 0.5) / stretch), 0);
  return {positions, weights / sum(weights, {1}, KeepDims::yes)};
}

/// `factor` is the caller's ratio of the sizes, or 0.
Taps taps_for(Filter filter, int64_t size, int64_t outputs, double factor, bool aligns_corners) {
  require(size > 0 && outputs > 0 && (factor == 0 || factor > 1e-6), "sizes and scales must be positive");
  double scale = factor > 0 ? 1 / factor : static_cast<double>(size) / static_cast<double>(outputs);
  if (aligns_corners)
    scale = outputs > 1 ? static_cast<double>(size - 1) / static_cast<double>(outputs - 1) : 0;
  const Value output = cast(unsqueeze(iota(outputs), 1), DType::float64);
  if (filter >= Filter::smooth_linear) return antialiased(filter, output, size, scale);
  if (filter <= Filter::nearest_exact) {
    // In float32, as PyTorch computes it, since the rounding picks the pixel.
    return {
        cast(cast(filter == Filter::nearest ? output : output + 0.5, DType::float32) * scale, DType::int64),
        full({1, 1}, 1, DType::float64)};
  }
  if (filter == Filter::linear && size == outputs)
    return {cast(output, DType::int64), full({1, 1}, 1, DType::float64)};
  Value source = aligns_corners ? output * scale : (output + 0.5) * scale - 0.5;
  if (filter == Filter::linear) source = maximum(source, 0);
  const Value positions =
      cast(floor(source), DType::int64) + (filter == Filter::linear ? iota(2) : iota(4) - 1);
  return {positions,
          filter == Filter::linear ? 1 - abs(source - positions) : cubic_weight(source - positions, -0.75)};
}

std::vector<std::string> scale_names(int dims) {
  const std::vector<std::string> names = {"scales_d", "scales_h", "scales_w"};
  return dims == 1 ? std::vector<std::string>{"scales"} : std::vector(names.end() - dims, names.end());
}

Value upsample(const Call& c, Value x, Filter filter, int dims) {
  std::vector<Taps> taps;
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t size = x.size(dim - dims);
    const double factor =
        c.has("scale_factors") ? c.reals("scale_factors", dims)[dim] : c.real_or(scale_names(dims)[dim], 0);
    require(std::abs(factor) < 1e6, "a scale of {} is too large", factor);
    const int64_t outputs = c.has("output_size") ? per_dim(c, "output_size", dims)[dim]
                                                 : static_cast<int64_t>(static_cast<double>(size) * factor);
    taps.push_back(taps_for(filter, size, outputs, factor, c.flag("align_corners")));
  }
  return resample(x, taps);
}

void define(Registry& r, const std::string& name, Filter filter, int dims) {
  const std::string corners = filter <= Filter::nearest_exact ? "" : ", bool align_corners";
  std::string rest = "int[] output_size" + corners;
  for (const std::string& scale : scale_names(dims)) rest += ", float? " + scale;
  r.define(fmt::format("{}(Tensor self, {})", name, rest),
           [=](const Call& c) { return upsample(c, c["self"], filter, dims); });
  r.define(fmt::format("{}.vec(Tensor input, int[]? output_size{}, float[]? scale_factors)", name, corners),
           [=](const Call& c) { return upsample(c, c["input"], filter, dims); });
  r.define(fmt::format("{}_backward(Tensor grad_output, int[] input_size, {})", name, rest),
           [=](const Call& c) {
             return adjoint(c.integers("input_size"), c["grad_output"],
                            [&](Value x) { return upsample(c, x, filter, dims); });
           });
}

}  // namespace

void define_upsampling(Registry& r) {
  for (int dims = 1; dims <= 3; ++dims) {
    define(r, fmt::format("upsample_nearest{}d", dims), Filter::nearest, dims);
    define(r, fmt::format("_upsample_nearest_exact{}d", dims), Filter::nearest_exact, dims);
  }
  define(r, "upsample_linear1d", Filter::linear, 1);
  define(r, "upsample_bilinear2d", Filter::linear, 2);
  define(r, "upsample_trilinear3d", Filter::linear, 3);
  define(r, "upsample_bicubic2d", Filter::cubic, 2);
  define(r, "_upsample_bilinear2d_aa", Filter::smooth_linear, 2);
  define(r, "_upsample_bicubic2d_aa", Filter::smooth_cubic, 2);
  define(r, "_upsample_lanczos2d_aa", Filter::smooth_lanczos, 2);
}

}  // namespace dtplan::aten
