#include <cmath>

#include "planner/ops/aten/reduction_arguments.h"

namespace dtplan::aten {
namespace {

Value floating_input(const Call& c) {
  const Value x = accumulated(c);
  require(is_floating(x.dtype()), "it needs floating-point values; cast the {} first",
          to_string(c["self"].dtype()));
  return x;
}

/// The variance and the mean, in the compute type.
std::pair<Value, Value> moments(const Call& c) {
  const Value x = widen(floating_input(c));
  const Dims dims = reduced_dims(c);
  const double correction = c.has("unbiased") ? c.real("unbiased") : c.real_or("correction", 1);
  const Value average = mean(x, dims, KeepDims::yes);
  const Value centred = x - average;
  const Value variance = sum(centred * centred, dims, keep_dims(c)) /
                         std::max(0.0, static_cast<double>(reduced_count(x, dims)) - correction);
  return {variance, reshape(average, variance.shape())};
}

Value vector_norm(const Call& c, double order) {
  const Value x = floating_input(c);
  const Dims dims = reduced_dims(c);
  if (order == 0) return sum(cast(~equal(x, 0), x.dtype()), dims, keep_dims(c));
  if (std::isinf(order))
    return order > 0 ? amax(abs(x), dims, keep_dims(c)) : amin(abs(x), dims, keep_dims(c));
  return reduce(x, {Reduction::norm, order}, dims, keep_dims(c));
}

/// all() is the least truth value, and any() the greatest. An empty list of dims reduces nothing.
Value quantified(const Call& c, Reduction::Kind kind) {
  const Value x = c["self"];
  const Value result = reduce(cast(x, DType::boolean), {kind},
                              c.has("dim") ? c.integers("dim") : all_dims(x.rank()), keep_dims(c));
  return x.dtype() == DType::uint8 ? cast(result, DType::uint8) : result;
}

Value histogram(const Call& c) {
  const int64_t bins = c.integer("bins");
  require(bins > 0, "bins must be positive, not {}", bins);
  const Value x = cast(with_rank(c["self"], 1),
                       is_floating(c["self"].dtype()) ? compute_type(c["self"].dtype()) : DType::float64);
  const bool spans_data = c.real("min") == c.real("max") && x.elements() > 0;
  const Value least = spans_data ? amin(x, all_dims(x.rank())) : cast(c["min"], x.dtype());
  const Value most = spans_data ? amax(x, all_dims(x.rank())) : cast(c["max"], x.dtype());
  const Value margin = cast(equal(least, most), x.dtype());
  const Value low = least - margin;
  const Value high = most + margin;
  const Value inside = (x >= low) & (x <= high);
  const Value bin = minimum(cast(where(inside, (x - low) * bins / (high - low), 0), DType::int64), bins - 1);
  // Counted in the result's own kind of number, since a partial sum does not pass a cast between kinds.
  const DType counts = is_floating(c["self"].dtype()) ? DType::float64 : DType::int64;
  return cast(scatter_combined({bins}, {prim::kIndexed}, {bin}, cast(inside, counts), {}), c["self"].dtype());
}

void define_sums(Registry& r) {
  const std::string rest = "int[]? dim, bool keepdim=False, ScalarType? dtype)";
  r.define("sum.default|dim_IntList(Tensor self, " + rest,
           [](const Call& c) { return sum(accumulated(c), reduced_dims(c), keep_dims(c)); });
  r.define("nansum(Tensor self, " + rest, [](const Call& c) {
    return sum(where(is_nan(c["self"]), false, accumulated(c)), reduced_dims(c), keep_dims(c));
  });
  r.define("prod.default|dim_int(Tensor self, " + rest, [](const Call& c) {
    return reduce(accumulated(c), {Reduction::product}, reduced_dims(c), keep_dims(c));
  });
  r.define("mean.default|dim(Tensor self, " + rest, [](const Call& c) {
    const Value x = floating_input(c);
    return cast(mean(widen(x), reduced_dims(c), keep_dims(c)), x.dtype());
  });
  r.define("logsumexp(Tensor self, int[] dim, bool keepdim=False)", [](const Call& c) {
    const DType dtype = floating_type(c["self"].dtype());
    const Value kept = logsumexp(cast(c["self"], compute_type(dtype)), reduced_dims(c));
    return cast(c.flag("keepdim") ? kept : squeeze(kept, reduced_dims(c)), dtype);
  });
  r.define("linalg_vector_norm(Tensor self, Scalar ord=2, " + rest,
           [](const Call& c) { return vector_norm(c, c.real("ord")); });
  r.define("norm.Scalar|ScalarOpt_dim|ScalarOpt_dtype|ScalarOpt_dim_dtype(Tensor self, Scalar? p, " + rest,
           [](const Call& c) { return vector_norm(c, c.real_or("p", 2)); });
  r.define("linalg__powsum(Tensor self, Scalar ord=2, " + rest, [](const Call& c) {
    const Value x = floating_input(c);
    return cast(sum(pow(abs(widen(x)), c["ord"]), reduced_dims(c), keep_dims(c)), x.dtype());
  });
  r.define("histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0)", histogram);
}

void define_moments(Registry& r) {
  const std::string rest =
      ".correction|dim|default(Tensor self, int[]? dim, Scalar? correction, bool? unbiased, bool "
      "keepdim=False)";
  for (const bool takes_root : {false, true}) {
    const auto both = [takes_root](const Call& c) -> Results {
      const auto [variance, average] = moments(c);
      return {cast(takes_root ? sqrt(variance) : variance, c["self"].dtype()),
              cast(average, c["self"].dtype())};
    };
    r.define((takes_root ? "std_mean" : "var_mean") + rest, both);
    r.define((takes_root ? "std" : "var") + rest, [both](const Call& c) { return both(c).values[0]; });
  }
}

}  // namespace

void define_reductions(Registry& registry) {
  define_sums(registry);
  define_moments(registry);
  registry.define("all.default|dim|dims(Tensor self, int[]? dim, bool keepdim=False)",
                  [](const Call& c) { return quantified(c, Reduction::min); });
  registry.define("any.default|dim|dims(Tensor self, int[]? dim, bool keepdim=False)",
                  [](const Call& c) { return quantified(c, Reduction::max); });
}

}  // namespace dtplan::aten
