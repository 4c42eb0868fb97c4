#include <algorithm>

#include "planner/ops/aten/families.h"

namespace dtplan::aten {
namespace {

/// A tensor less its mean and over its deviation. The statistics keep the reduced dims.
struct Standardized {
  Value values, average, variance, inverse_deviation;
};

Standardized standardize(Value x, const Dims& dims, Value eps) {
  const Value average = mean(x, dims, KeepDims::yes);
  const Value centred = x - average;
  const Value variance = mean(centred * centred, dims, KeepDims::yes);
  const Value inverse_deviation = 1.0 / sqrt(variance + eps);
  return {centred * inverse_deviation, average, variance, inverse_deviation};
}

/// The gradient of standardize()'s input, from that of its values.
Value standardize_backward(Value gradient, Value values, Value inverse_deviation, const Dims& dims) {
  return (gradient - mean(gradient, dims, KeepDims::yes) -
          values * mean(gradient * values, dims, KeepDims::yes)) *
         inverse_deviation;
}

/// A vector with one entry a channel, shaped to broadcast along dim 1 of `like`.
Value per_channel(Value vector, Value like) {
  require(like.rank() >= 2, "shape {} has no channel dim", to_string(like.shape()));
  Shape shape(like.rank() - 1, 1);
  shape[0] = like.size(1);
  return reshape(widen(vector), shape);
}

Value channel_affine(const Call& c, Value x) {
  if (c.has("weight")) x = x * per_channel(c["weight"], x);
  return cast(c.has("bias") ? x + per_channel(c["bias"], x) : x, c["input"].dtype());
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

Value weighted(const Call& c, Value x) { return c.has("weight") ? x * c["weight"] : x; }

Results layer_norm(const Call& c) {
  const Standardized standard = standardize(widen(c["input"]), normalized_dims(c), c["eps"]);
  const Value scaled = weighted(c, standard.values);
  const DType dtype = c["input"].dtype();
  return {cast(c.has("bias") ? scaled + c["bias"] : scaled, dtype), cast(standard.average, dtype),
          cast(standard.inverse_deviation, dtype)};
}

Results layer_norm_backward(const Call& c) {
  const Value gradient = widen(c["grad_out"]);
  const Value values = (widen(c["input"]) - c["mean"]) * c["rstd"];
  const Shape shape = c.integers("normalized_shape");
  return masked(c, {cast(standardize_backward(weighted(c, gradient), values, c["rstd"], normalized_dims(c)),
                         c["input"].dtype()),
                    cast(sum_to(gradient * values, shape), c.optional("weight").value_or(c["input"]).dtype()),
                    cast(sum_to(gradient, shape), c.optional("bias").value_or(c["input"]).dtype())});
}

Results rms_norm(const Call& c) {
  const Value x = widen(c["input"]);
  const double eps = c.real_or("eps", x.dtype() == DType::float64 ? 0x1p-52 : 0x1p-23);
  const Value inverse = 1.0 / sqrt(mean(x * x, normalized_dims(c), KeepDims::yes) + eps);
  return {cast(weighted(c, x * inverse), c["input"].dtype()), inverse};
}

Results rms_norm_backward(const Call& c) {
  const Value values = widen(c["input"]) * c["rstd"];
  const Value gradient = weighted(c, widen(c["grad_out"]));
  const Value of_input =
      (gradient - values * mean(gradient * values, normalized_dims(c), KeepDims::yes)) * c["rstd"];
  return masked(
      c, {cast(of_input, c["input"].dtype()),
          cast(sum_to(widen(c["grad_out"]) * values, c.integers("normalized_shape")), c["input"].dtype())});
}

Dims all_but_channels(Value x) {
  require(x.rank() >= 2, "shape {} has no channel dim", to_string(x.shape()));
  Dims dims = all_dims(x.rank());
  dims.erase(dims.begin() + 1);
  return dims;
}

enum class RunningStats { written, returned };

/// The output, the batch's mean and inverse deviation, `workspaces` empty tensors, and the new running
/// statistics.
Results batch_norm(const Call& c, RunningStats running, int workspaces) {
  const Value x = widen(c["input"]);
  const DType dtype = c.optional("running_mean").value_or(c["input"]).dtype();
  const bool training = c.flag("training");
  const Dims dims = all_but_channels(x);
  const Standardized batch = standardize(x, dims, c["eps"]);
  const auto saved = [&](Value statistic) {
    return training ? cast(squeeze(statistic, dims), dtype) : absent(dtype);
  };
  const Value values =
      training ? batch.values
               : (x - per_channel(c["running_mean"], x)) / sqrt(per_channel(c["running_var"], x) + c["eps"]);
  Results results = {channel_affine(c, values), saved(batch.average), saved(batch.inverse_deviation)};
  results.values.insert(results.values.end(), workspaces, absent(DType::uint8));

  const auto samples = static_cast<double>(reduced_count(x, dims));
  for (const auto& [name, statistic] : {std::pair("running_mean", batch.average),
                                        {"running_var", batch.variance * (samples / (samples - 1))}}) {
    if (!c.has(name)) continue;
    const Value updated =
        training
            ? cast(widen(c[name]) * (1 - c.real("momentum")) + squeeze(statistic, dims) * c.real("momentum"),
                   dtype)
            : copy(c[name]);
    if (running == RunningStats::returned) results.values.push_back(updated);
    if (running == RunningStats::written && training) results.write(c[name], updated);
  }
  return results;
}

Results batch_norm_backward(const Call& c) {
  const Value x = widen(c["input"]);
  const Value gradient = widen(c["grad_out"]);
  const Dims dims = all_but_channels(x);
  const bool training = c.flag("train");
  const Value inverse =
      training ? per_channel(c["save_invstd"], x) : 1.0 / sqrt(per_channel(c["running_var"], x) + c["eps"]);
  const Value values = (x - per_channel(c[training ? "save_mean" : "running_mean"], x)) * inverse;
  const Value scale = c.has("weight") ? inverse * per_channel(c["weight"], x) : inverse;
  const Value of_bias = sum(gradient, dims, KeepDims::yes);
  const Value of_weight = sum(gradient * values, dims, KeepDims::yes);
  const Value through =
      training ? gradient - (of_bias + values * of_weight) / static_cast<double>(reduced_count(x, dims))
               : gradient;
  const DType dtype = c.optional("weight").value_or(c["input"]).dtype();
  return masked(c, {cast(through * scale, c["input"].dtype()), cast(squeeze(of_weight, dims), dtype),
                    cast(squeeze(of_bias, dims), dtype)});
}

Value by_groups(Value x, int64_t groups) {
  require(x.rank() >= 2 && groups > 0 && x.size(1) % groups == 0,
          "shape {} does not have channels for {} groups", to_string(x.shape()), groups);
  return unflatten(x, 1, {groups, x.size(1) / groups});
}

Dims within_group(Value grouped) {
  const Dims dims = all_dims(grouped.rank());
  return {dims.begin() + 2, dims.end()};
}

Results group_norm(const Call& c, int64_t groups) {
  const Value x = by_groups(widen(c["input"]), groups);
  const Standardized standard = standardize(x, within_group(x), c["eps"]);
  const auto saved = [&](Value statistic) {
    return cast(squeeze(statistic, within_group(x)), c["input"].dtype());
  };
  return {channel_affine(c, reshape(standard.values, c["input"].shape())), saved(standard.average),
          saved(standard.inverse_deviation)};
}

Results group_norm_backward(const Call& c) {
  const Value input = c["input"];
  const Value x = by_groups(widen(input), c.integer("group"));
  Shape per_group(x.rank(), 1);
  std::copy_n(x.shape().begin(), 2, per_group.begin());
  const Value inverse = reshape(c["rstd"], per_group);
  const Value values = (x - reshape(c["mean"], per_group)) * inverse;
  const Value gradient = widen(c["grad_out"]);
  const Value scaled =
      reshape(c.has("weight") ? gradient * per_channel(c["weight"], input) : gradient, x.shape());
  const auto total = [&](Value terms) { return cast(sum(terms, all_but_channels(input)), input.dtype()); };
  return masked(c,
                {cast(reshape(standardize_backward(scaled, values, inverse, within_group(x)), input.shape()),
                      input.dtype()),
                 total(gradient * reshape(values, input.shape())), total(gradient)});
}

Value weight_norm(const Call& c) {
  Dims dims = all_dims(c["v"].rank());
  // To PyTorch, -1 is not the last dim but none.
  if (c.integer("dim") != -1) std::erase(dims, wrap_dim(c.integer("dim"), c["v"].rank()));
  return c["v"] * (c["g"] / reduce(c["v"], {Reduction::norm, 2}, dims, KeepDims::yes));
}

void define_batch_norms(Registry& r) {
  const auto define = [&](std::string_view name, std::string_view training, RunningStats running,
                          int workspaces) {
    r.define(fmt::format("{}(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
                         "running_var, bool training{}, float momentum, float eps)",
                         name, training),
             [=](const Call& c) { return batch_norm(c, running, workspaces); });
  };
  define("native_batch_norm", "", RunningStats::written, 0);
  define("_native_batch_norm_legit.default|no_stats", "", RunningStats::written, 0);
  define("_native_batch_norm_legit_no_training", "=False", RunningStats::written, 0);
  define("_native_batch_norm_legit_functional", "", RunningStats::returned, 0);
  define("_batch_norm_with_update", "=True", RunningStats::written, 1);
  define("_batch_norm_with_update_functional", "=True", RunningStats::returned, 1);
  r.define(
      "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, "
      "bool training, float momentum, float eps)",
      [](const Call& c) {
        const Results all = batch_norm(c, RunningStats::written, 0);
        Results results = all.values[0];
        for (const Results::Write& write : all.writes) results.write(write.target, all.values[write.result]);
        return results;
      });
  r.define(
      "native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, Tensor? running_mean, "
      "Tensor? running_var, "
      "Tensor? save_mean, Tensor? save_invstd, bool train, float eps, bool[] output_mask)",
      batch_norm_backward);
}

}  // namespace

void define_normalizations(Registry& r) {
  define_batch_norms(r);
  r.define("native_layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, float eps)",
           layer_norm);
  r.define("layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, float eps=1e-05)",
           [](const Call& c) { return layer_norm(c).values[0]; });
  r.define(
      "native_layer_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor mean, Tensor "
      "rstd, Tensor? weight, Tensor? bias, bool[] output_mask)",
      layer_norm_backward);
  r.define("_fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps)", rms_norm);
  r.define("rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps)",
           [](const Call& c) { return rms_norm(c).values[0]; });
  r.define(
      "_fused_rms_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor rstd, Tensor? "
      "weight, bool[] output_mask)",
      rms_norm_backward);
  r.define(
      "native_group_norm(Tensor input, Tensor? weight, Tensor? bias, int N, int C, int HxW, int group, float "
      "eps)",
      [](const Call& c) { return group_norm(c, c.integer("group")); });
  r.define("group_norm(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps=1e-05)",
           [](const Call& c) { return group_norm(c, c.integer("num_groups")).values[0]; });
  r.define(
      "native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, "
      "int N, int C, int HxW, int group, bool[] output_mask)",
      group_norm_backward);
  r.define(
      "instance_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, "
      "bool use_input_stats, float momentum, float eps)",
      [](const Call& c) {
        require(!c.has("running_mean"), "instance norm with running statistics is not supported");
        return group_norm(c, c["input"].size(1)).values[0];
      });
  r.define("_weight_norm(Tensor v, Tensor g, int dim=0)", weight_norm);
}

}  // namespace dtplan::aten
