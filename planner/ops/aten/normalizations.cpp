#include <algorithm>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

enum class Scale { plain, logarithmic };

Value softmax(const Call& c, Scale scale) {
  const DType dtype = c.dtype_or(c.flag("half_to_float") ? DType::float32 : c["self"].dtype());
  require(is_floating(dtype), "softmax needs floating-point values, not {}", to_string(dtype));
  const Dims dims = {c.integer("dim")};
  const Value x = widen(cast(c["self"], dtype));
  const Value shifted = x - amax(x, dims, KeepDims::yes);  // Keeps exp from overflowing.
  const Value weights = exp(shifted);
  const Value total = sum(weights, dims, KeepDims::yes);
  return cast(scale == Scale::plain ? weights / total : shifted - log(total), dtype);
}

/// The trailing dims of `input` that `normalized_shape` spans.
Dims normalized_dims(const Call& c) {
  const Shape& shape = c["input"].shape();
  const Shape normalized = c.integers("normalized_shape");
  require(
      normalized.size() <= shape.size() && std::equal(normalized.rbegin(), normalized.rend(), shape.rbegin()),
      "shape {} does not end in normalized_shape {}", to_string(shape), to_string(normalized));
  Dims dims = all_dims(count(shape));
  dims.erase(dims.begin(), dims.end() - count(normalized));
  return dims;
}

Results layer_norm(const Call& c) {
  const Dims dims = normalized_dims(c);
  const Value x = widen(c["input"]);
  const Value average = mean(x, dims, KeepDims::yes);
  const Value centred = x - average;
  const Value inverse_deviation = 1.0 / sqrt(mean(centred * centred, dims, KeepDims::yes) + c["eps"]);
  Value result = centred * inverse_deviation;
  if (c.has("weight")) result = result * c["weight"];
  if (c.has("bias")) result = result + c["bias"];
  const DType dtype = c["input"].dtype();
  return {cast(result, dtype), cast(average, dtype), cast(inverse_deviation, dtype)};
}

}  // namespace

void define_normalizations(Registry& registry) {
  const auto plain = [](const Call& c) { return softmax(c, Scale::plain); };
  const auto logarithmic = [](const Call& c) { return softmax(c, Scale::logarithmic); };
  registry.define("_softmax(Tensor self, int dim, bool half_to_float=False)", plain);
  registry.define("softmax.int(Tensor self, int dim, ScalarType? dtype)", plain);
  registry.define("_log_softmax(Tensor self, int dim, bool half_to_float=False)", logarithmic);
  registry.define("log_softmax.int(Tensor self, int dim, ScalarType? dtype)", logarithmic);
  registry.define(
      "native_layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, float eps)",
      layer_norm);
  registry.define(
      "layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, float eps=1e-05)",
      [](const Call& c) { return layer_norm(c).values[0]; });
}

}  // namespace dtplan::aten
