#include <algorithm>
#include <numeric>

#include "planner/ops/aten/windows.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan::aten {
namespace {

/// The windows along each spatial dim. A tap's weight is its share of an average, and 0 if it is not in the
/// window.
using Windows = std::vector<Taps>;

Windows sliding(const Call& c, Value x, int dims) {
  const Shape kernel = per_dim(c, "kernel_size", dims);
  const Shape stride = per_dim(c, "stride", dims, kernel);
  const Shape padding = per_dim(c, "padding", dims, {0});
  const Shape dilation = per_dim(c, "dilation", dims, {1});
  Windows windows;
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t size = x.size(dim - dims);
    require(stride[dim] > 0 && kernel[dim] > 0, "a kernel's size and stride must be positive");
    const int64_t room = size + 2 * padding[dim] - (kernel[dim] - 1) * dilation[dim] - 1 +
                         (c.flag("ceil_mode") ? stride[dim] - 1 : 0);
    require(room >= 0, "the kernel is larger than the padded input {}", to_string(x.shape()));
    // The last window must start inside the input or its leading padding.
    const int64_t outputs =
        room / stride[dim] +
        (c.flag("ceil_mode") && room / stride[dim] * stride[dim] >= size + padding[dim] ? 0 : 1);
    const Value positions = sliding_positions(outputs, kernel[dim], stride[dim], dilation[dim], padding[dim]);
    const Value inside = cast((positions >= 0) & (positions < size), DType::float64);
    const Value counted =
        c.flag("count_include_pad") ? cast(positions < size + padding[dim], DType::float64) : inside;
    const Value divisor = c.has("divisor_override") ? Value(dim == 0 ? c.real("divisor_override") : 1)
                                                    : sum(counted, {1}, KeepDims::yes);
    windows.push_back({positions, inside / divisor});
  }
  return windows;
}

Windows adaptive(const Shape& input, const Shape& outputs) {
  require(input.size() >= outputs.size(), "shape {} has too few dims", to_string(input));
  Windows windows;
  for (size_t dim = 0; dim < outputs.size(); ++dim) {
    const int64_t size = input[input.size() - outputs.size() + dim];
    const int64_t parts = std::max<int64_t>(outputs[dim], 1);
    const Value output = unsqueeze(iota(outputs[dim]), 1);
    const Value start = output * size / parts;
    const Value end = ((output + 1) * size + parts - 1) / parts;
    const Value positions = start + iota(size % parts == 0 ? size / parts : size / parts + 2);
    windows.push_back({positions, cast(positions < end, DType::float64) / cast(end - start, DType::float64)});
  }
  return windows;
}

Windows fractional(const Call& c, int dims) {
  const Value x = c["self"];
  const Shape kernel = per_dim(c, "kernel_size", dims);
  const Shape outputs = per_dim(c, "output_size", dims);
  const Value samples =
      x.rank() == dims + 1 ? select(c["random_samples"], 0, 0) : slice(c["random_samples"], 0, 0, x.size(0));
  Windows windows;
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t last = x.size(dim - dims) - kernel[dim];
    const int sample_index =
        dims == 2 ? 1 - dim : dim;  // The two-dimensional kernel draws for the width first.
    const Value sample = slice(samples, -1, sample_index, sample_index + 1);
    const double step =
        outputs[dim] > 1 ? static_cast<double>(last) / static_cast<double>(outputs[dim] - 1) : 0;
    const Value output = iota(outputs[dim]);
    const Value start =
        where(output < outputs[dim] - 1,
              cast((output + sample) * step, DType::int64) - cast(sample * step, DType::int64), last);
    windows.push_back({unsqueeze(start, -1) + iota(kernel[dim]), full({1, 1}, 1, DType::float64)});
  }
  return windows;
}

/// The coordinates that flat indices into the last `dims` dims of `shape` stand for, and how they address it.
std::pair<std::vector<int>, std::vector<Value>> unravel(Value flat, const Shape& shape, int dims) {
  require(count(shape) >= dims && flat.rank() == count(shape), "indices {} do not suit shape {}",
          to_string(flat.shape()), to_string(shape));
  std::vector<int> addressing(shape.size(), prim::kIndexed);
  std::iota(addressing.begin(), addressing.end() - dims, 0);
  std::vector<Value> coordinates;
  for (int dim = count(shape) - dims; dim < count(shape); ++dim)
    coordinates.push_back(flat / strides_of(shape)[dim] % shape[dim]);
  return {addressing, coordinates};
}

Results max_pool(Value x, const Windows& windows) {
  const int dims = count(windows);
  std::vector<Value> positions;
  Value flat = 0;
  Value inside = true;
  Dims taps;
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t size = x.size(dim - dims);
    positions.push_back(among_dims(minimum(maximum(windows[dim].positions, 0), size - 1), dim, dims));
    flat = flat * size + positions.back();
    inside = inside & among_dims(windows[dim].weights > 0, dim, dims);
    taps.push_back(dim - dims);
  }
  const Value read = windows_of(x, positions);
  const Value best =
      amax(where(inside, read, is_floating(x.dtype()) ? Value(-kInfinity) : amin(read, taps, KeepDims::yes)),
           taps, KeepDims::yes);
  const Value indices = amin(where(inside & (equal(read, best) | is_nan(read)), flat, INT64_MAX), taps);
  // Reading the values through the indices sends the gradient to the first of equal maxima alone.
  const auto [addressing, coordinates] = unravel(indices, x.shape(), dims);
  return {gather(x, addressing, coordinates, indices.shape()), indices};
}

Value max_pool_backward(const Call& c, int dims) {
  const auto [addressing, coordinates] = unravel(c["indices"], c["self"].shape(), dims);
  return scatter_combined(c["self"].shape(), addressing, coordinates, c["grad_output"], {});
}

Value unpool(const Call& c, int dims) {
  Shape shape = c["self"].shape();
  require(count(shape) >= dims, "shape {} has too few dims", to_string(shape));
  std::ranges::copy(per_dim(c, "output_size", dims), shape.end() - dims);
  const auto [addressing, coordinates] = unravel(c["indices"], shape, dims);
  return scatter(full(shape, 0, c["self"].dtype()), addressing, coordinates, c["self"]);
}

void define_for(Registry& r, int dims) {
  const auto define = [&](std::string_view stem, const std::string& rest, BodyWriter body) {
    r.define(fmt::format("{}{}d{}", stem, dims, rest), std::move(body));
  };
  const std::string slides =
      "Tensor self, int[] kernel_size, int[] stride=[], int[] padding=0, bool ceil_mode=False, ";
  const std::string average = slides + "bool count_include_pad=True, int? divisor_override)";
  const std::string greatest = slides + "int[] dilation=1";
  define("avg_pool", "(" + average,
         [dims](const Call& c) { return resample(c["self"], sliding(c, c["self"], dims)); });
  define("max_pool", "_with_indices(" + greatest + ")",
         [dims](const Call& c) { return max_pool(c["self"], sliding(c, c["self"], dims)); });
  define("max_pool", "(" + greatest + ")",
         [dims](const Call& c) { return max_pool(c["self"], sliding(c, c["self"], dims)).values[0]; });
  const auto adapted = [dims](const Call& c) {
    return adaptive(c["self"].shape(), per_dim(c, "output_size", dims));
  };
  const std::string sized = "(Tensor self, int[] output_size)";
  define("adaptive_avg_pool", sized, [adapted](const Call& c) { return resample(c["self"], adapted(c)); });
  define("adaptive_max_pool", sized, [adapted](const Call& c) { return max_pool(c["self"], adapted(c)); });
  if (dims == 1) return;

  define("_adaptive_avg_pool", sized, [adapted](const Call& c) { return resample(c["self"], adapted(c)); });
  define("_adaptive_avg_pool", "_backward(Tensor grad_output, Tensor self)", [dims](const Call& c) {
    const Shape& outputs = c["grad_output"].shape();
    require(count(outputs) >= dims, "shape {} has too few dims", to_string(outputs));
    return adjoint(c["self"].shape(), c["grad_output"], [&](Value x) {
      return resample(x, adaptive(x.shape(), {outputs.end() - dims, outputs.end()}));
    });
  });
  define("avg_pool", "_backward(Tensor grad_output, " + average, [dims](const Call& c) {
    return adjoint(c["self"].shape(), c["grad_output"],
                   [&](Value x) { return resample(x, sliding(c, x, dims)); });
  });
  define("max_pool", "_with_indices_backward(Tensor grad_output, " + greatest + ", Tensor indices)",
         [dims](const Call& c) { return max_pool_backward(c, dims); });
  define("fractional_max_pool", "(Tensor self, int[] kernel_size, int[] output_size, Tensor random_samples)",
         [dims](const Call& c) { return max_pool(c["self"], fractional(c, dims)); });
  define("max_unpool", "(Tensor self, Tensor indices, int[] output_size, int[]? stride, int[]? padding)",
         [dims](const Call& c) { return unpool(c, dims); });
}

}  // namespace

void define_pooling(Registry& registry) {
  for (int dims = 1; dims <= 3; ++dims) define_for(registry, dims);
}

}  // namespace dtplan::aten
