#include <cmath>

#include "planner/ops/aten/families.h"

/// Every draw is a function of an element's global index, so one seed gives the same values on every mesh.
namespace dtplan::aten {
namespace {

Results dropout(Value x, double rate, const Shape& mask_shape) {
  require(rate >= 0 && rate <= 1, "a dropout probability must be from 0 to 1, not {}", rate);
  const Value kept = uniform(mask_shape) >= rate;
  const Value scale = cast(kept, compute_type(x.dtype())) * (rate < 1 ? 1 / (1 - rate) : 0.0);
  return {cast(widen(x) * scale, x.dtype()), kept};
}

Value gaussian(const Shape& shape) { return apply(prim::Function::ndtri, uniform(shape)); }

/// On the grid of `dtype`'s values below 1, so that rounding cannot reach 1.
Value unit_interval(const Shape& shape, DType dtype) {
  double steps = dtype == DType::float64 ? 0x1p52 : 0x1p24;
  if (is_half(dtype)) steps = dtype == DType::float16 ? 0x1p11 : 0x1p8;
  return floor(uniform(shape) * steps) / steps;
}

/// Defines a factory that takes its shape from `size` or `self`, and its dtype from `dtype`, `self` or
/// `otherwise`.
void define_draw(Registry& r, std::string_view signature, Value (*draw)(const Call&, const Shape&, DType),
                 DType otherwise = DType::float32) {
  r.define(signature, [=](const Call& c) {
    const DType dtype = c.dtype_or(c.has("self") ? c["self"].dtype() : otherwise);
    return cast(draw(c, c.has("size") ? c.integers("size") : c["self"].shape(), dtype), dtype);
  });
}

Value integers(const Call& c, const Shape& shape, DType /*dtype*/) {
  require(c.integer("low") < c.integer("high"), "low must be below high");
  return cast(uniform(shape) * (c.real("high") - c.real("low")), DType::int64) + c["low"];
}

/// Sampling by exponential race, the Gumbel-max trick: outcome i finishes at a time drawn from Exp(weight i),
/// and so comes first with a probability in proportion to its weight.
Value multinomial(const Call& c) {
  const Value weights = c["self"];
  const int64_t samples = c.integer("num_samples");
  if (c.flag("replacement")) {
    Shape shape = weights.shape();
    shape.insert(shape.end() - std::min(weights.rank(), 1), samples);
    return squeeze(first_extreme(unsqueeze(weights, -2) / -log(uniform(shape)), Reduction::max, {-1}).second,
                   {-1});
  }
  require(weights.rank() > 0 && samples <= weights.size(-1),
          "{} samples are too many to draw without replacement", samples);
  const Value speeds = weights / -log(uniform(weights.shape()));
  return slice(argsort(speeds, -1, true), -1, 0, samples);
}

Results random_relu(const Call& c) {
  const Value x = c["self"];
  const double lower = c.real("lower");
  const double upper = c.real("upper");
  const Value slopes = cast(
      where(x <= 0,
            c.flag("training") ? uniform(x.shape()) * (upper - lower) + lower : Value((lower + upper) / 2),
            1),
      x.dtype());
  return {x * slopes, c.flag("training") ? slopes : copy(c["noise"])};
}

void define_distributions(Registry& r) {
  using S = const Shape&;
  const auto unit = [](const Call&, S shape, DType dtype) { return unit_interval(shape, dtype); };
  const auto standard = [](const Call&, S shape, DType) { return gaussian(shape); };
  const auto normal = [](const Call& c, S shape, DType) { return gaussian(shape) * c["std"] + c["mean"]; };
  define_draw(r, "rand.default|generator(int[] size, ScalarType? dtype)", unit);
  define_draw(r, "rand_like(Tensor self, ScalarType? dtype)", unit);
  define_draw(r, "randn.default|generator(int[] size, ScalarType? dtype)", standard);
  define_draw(r, "randn_like(Tensor self, ScalarType? dtype)", standard);
  define_draw(r, "randint.default|low(int low=0, int high, int[] size, ScalarType? dtype)", integers,
              DType::int64);
  define_draw(r, "randint_like.default|low_dtype(Tensor self, int low=0, int high, ScalarType? dtype)",
              integers);
  define_draw(r, "uniform(Tensor self, float from=0, float to=1)", [](const Call& c, S shape, DType dtype) {
    return unit_interval(shape, dtype) * (c.real("to") - c.real("from")) + c["from"];
  });
  define_draw(r, "normal_functional(Tensor self, float mean=0, float std=1)", normal);
  define_draw(r, "normal.float_float(float mean, float std, int[] size, ScalarType? dtype)", normal);
  r.define("normal.Tensor_float|Tensor_Tensor|float_Tensor(Tensor mean, Tensor std=1)", [](const Call& c) {
    return c["mean"] + cast(gaussian(broadcast_shapes(c["mean"].shape(), c["std"].shape())),
                            result_type({c["mean"], c["std"]})) *
                           c["std"];
  });
  define_draw(r, "log_normal(Tensor self, float mean=1, float std=2)",
              [](const Call& c, S shape, DType) { return exp(gaussian(shape) * c["std"] + c["mean"]); });
  define_draw(r, "exponential(Tensor self, float lambd=1)",
              [](const Call& c, S shape, DType) { return -log(uniform(shape)) / c["lambd"]; });
  define_draw(r, "geometric(Tensor self, float p)", [](const Call& c, S shape, DType) {
    return floor(log(uniform(shape)) / std::log1p(-c.real("p"))) + 1;
  });
  define_draw(r, "bernoulli.p|Tensor(Tensor self, Tensor p)",
              [](const Call& c, S shape, DType) { return uniform(shape) < c["p"]; });
  define_draw(r, "bernoulli(Tensor self)",
              [](const Call& c, S shape, DType) { return uniform(shape) < c["self"]; });
  r.define("bernoulli_.float|Tensor(Tensor self, Tensor p=0.5)", [](const Call& c) {
    Results results(std::vector<Value>{});
    results.write(c["self"], cast(uniform(c["self"].shape()) < c["p"], c["self"].dtype()));
    return results;
  });
  r.define("multinomial(Tensor self, int num_samples, bool replacement=False)", multinomial);
}

}  // namespace

void define_random(Registry& r) {
  define_distributions(r);
  r.define("native_dropout(Tensor input, float p, bool? train)", [](const Call& c) {
    return dropout(c["input"], c.has("train") && !c.flag("train") ? 0 : c.real("p"), c["input"].shape());
  });
  for (const bool by_channel : {false, true}) {
    r.define(fmt::format("{}dropout(Tensor input, float p, bool train)", by_channel ? "feature_" : ""),
             {.may_return_self = true}, [by_channel](const Call& c) {
               Shape mask = c["input"].shape();
               for (int dim = 2; dim < count(mask) && by_channel; ++dim) mask[dim] = 1;
               return c.flag("train") && c.real("p") != 0 ? dropout(c["input"], c.real("p"), mask).values[0]
                                                          : c["input"];
             });
  }
  r.define("native_dropout_backward(Tensor grad_output, Tensor mask, float scale)", [](const Call& c) {
    return cast(widen(c["grad_output"]) * c["mask"] * c["scale"], c["grad_output"].dtype());
  });
  const std::string leaky =
      "(Tensor self, Tensor noise, Scalar lower=0.125, Scalar upper=0.3333333333333333, bool training=False)";
  r.define("rrelu_with_noise" + leaky, [](const Call& c) {
    Results results = random_relu(c);
    results.writes.push_back({c["noise"], 1});
    return results;
  });
  r.define("rrelu_with_noise_functional" + leaky, random_relu);
}

}  // namespace dtplan::aten
