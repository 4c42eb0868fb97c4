#include "planner/ops/aten/windows.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan::aten {
namespace {

enum Interpolation : int64_t { kLinear, kNearest, kCubic };
enum Padding : int64_t { kZeros, kBorder, kReflection };

Value padded(const Call& c, Value position, int64_t size) {
  const auto last = static_cast<double>(size - 1);
  const double margin = c.flag("align_corners") ? 0 : 0.5;
  if (c.integer("padding_mode") == kReflection && last + margin > 0)
    position = reflected(position, cast(-margin, position.dtype()), cast(last + margin, position.dtype()));
  return c.integer("padding_mode") == kZeros
             ? position
             : where(position <= 0, 0, where(position >= last, last, position));
}

/// For coordinates in [-1, 1] with a last dim of size 1: the taps, along that dim.
Taps taps_at(const Call& c, Value coordinate, int64_t size) {
  const int64_t mode = c.integer("interpolation_mode");
  Value source =
      c.flag("align_corners") ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
  if (mode != kCubic) source = padded(c, source, size);
  Value positions = apply(prim::Function::round, source);
  Value weights = cast(1, source.dtype());
  if (mode == kLinear) {
    const Value fraction = source - floor(source);
    positions = floor(source) + iota(2);
    weights = where(iota(2) > 0, fraction, 1 - fraction);
  } else if (mode == kCubic) {
    positions = padded(c, floor(source) + (iota(4) - 1), size);
    weights = cubic_weight(source - (floor(source) + (iota(4) - 1)), -0.75);
  }
  const Value inside = (positions >= 0) & (positions < size);
  return {cast(where(inside, positions, 0), DType::int64), where(inside, weights, 0)};
}

Value sample(const Call& c) {
  const Value input = c["input"];
  const Value grid = unsqueeze(widen(c["grid"]), 1);
  const int dims = input.rank() - 2;
  require(dims >= 2 && grid.rank() == dims + 3 && grid.size(-1) == dims, "grid {} does not suit input {}",
          to_string(c["grid"].shape()), to_string(input.shape()));
  std::vector<Value> positions;
  Value weights = 1;
  Dims tap_dims;
  for (int dim = 0; dim < dims; ++dim) {
    const Taps taps = taps_at(c, slice(grid, -1, dims - 1 - dim, dims - dim), input.size(2 + dim));
    Shape shape = taps.positions.shape();
    shape.back() = 1;
    shape.resize(2 + 2 * dims, 1);
    shape[2 + dims + dim] = taps.positions.size(-1);
    positions.push_back(reshape(taps.positions, shape));
    weights = reshape(taps.weights, shape) * weights;
    tap_dims.push_back(dim - dims);
  }
  return cast(sum(windows_of(widen(input), positions) * weights, tap_dims), input.dtype());
}

}  // namespace

void define_grid_sampling(Registry& r) {
  const std::string rest =
      "Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners";
  r.define(fmt::format("grid_sampler({})", rest), sample);
  for (const int dims : {2, 3}) {
    r.define(fmt::format("grid_sampler_{}d({})", dims, rest), sample);
    r.define(fmt::format("grid_sampler_{}d_backward(Tensor grad_output, {}, bool[] output_mask)", dims, rest),
             [](const Call& c) {
               return pull_back({sample(c)}, {c["grad_output"]}, {c["input"], c["grid"]});
             });
  }
}

}  // namespace dtplan::aten
