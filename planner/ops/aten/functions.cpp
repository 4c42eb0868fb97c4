#include <cmath>
#include <numbers>

#include "planner/ops/aten/promotion.h"
#include "planner/ops/aten/windows.h"

namespace dtplan::aten {
namespace {

using prim::Function;
using X = const Operands&;
using enum Promotion;
using std::numbers::ln2;
using std::numbers::pi;
using std::numbers::sqrt2;

Value log_add_exp(Value a, Value b) {
  return where(equal(a, b), a + ln2, maximum(a, b) + log1p(exp(-abs(a - b))));
}
/// x times y, which is 0 where x is, unless `source` is NaN.
Value times_unless_zero(Value x, Value y, Value source) {
  return where(equal(x, 0) & ~is_nan(source), 0, x * y);
}

Value polygamma(X operands) {
  const int64_t n = operands.call.integer("n");
  require(n >= 0, "n must not be negative, but it is {}", n);
  if (n == 0) return apply(Function::digamma, operands[0]);
  return apply(Function::zeta, n + 1, cast(operands[0], DType::float64)) *
         ((n % 2 == 1 ? 1 : -1) * std::tgamma(n + 1));
}

Value multivariate_log_gamma(X operands) {
  const int64_t p = operands.call.integer("p");
  require(p >= 1, "p must be 1 or more, not {}", p);
  const Value shifts = cast(iota(p), operands[0].dtype()) * 0.5;
  return sum(apply(Function::lgamma, unsqueeze(operands[0], -1) - shifts), {-1}) +
         static_cast<double>(p) * static_cast<double>(p - 1) / 4 * std::log(pi);
}

Value log_normal_cdf(Value x) {
  const Value t = x / sqrt2;
  return where(x < -1, log(apply(Function::erfcx, -t) / 2) - t * t, log1p(-apply(Function::erfc, t) / 2));
}

void define_elementary(Registry& r) {
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Function>>{{"exp", Function::exp},
                                                               {"expm1", Function::expm1},
                                                               {"log", Function::log},
                                                               {"log1p", Function::log1p},
                                                               {"sqrt", Function::sqrt},
                                                               {"sin", Function::sin},
                                                               {"cos", Function::cos},
                                                               {"tan", Function::tan},
                                                               {"asin", Function::asin},
                                                               {"acos", Function::acos},
                                                               {"atan", Function::atan},
                                                               {"sinh", Function::sinh},
                                                               {"cosh", Function::cosh},
                                                               {"tanh", Function::tanh},
                                                               {"asinh", Function::asinh},
                                                               {"acosh", Function::acosh},
                                                               {"atanh", Function::atanh}}) {
    unary(r, name, floating, function);
  }
  unary(r, {"rsqrt"}, floating, [](Value x) { return 1.0 / sqrt(x); });
  unary(r, {"exp2"}, floating, [](Value x) { return pow(2.0, x); });
  unary(r, {"log2"}, floating, [](Value x) { return log(cast(x, DType::float64)) / ln2; });
  unary(r, {"log10"}, floating, [](Value x) { return log(cast(x, DType::float64)) / std::numbers::ln10; });
  unary(r, {"sinc"}, floating, [](Value x) { return sine_over(cast(x, DType::float64) * pi); });
  binary(r, {"atan2"}, floating, [](Value a, Value b) { return apply(Function::atan2, a, b); });
  binary(r, {"hypot"}, floating, [](Value a, Value b) {
    return sqrt(pow(cast(a, DType::float64), 2) + pow(cast(b, DType::float64), 2));
  });
  binary(r, {"logaddexp"}, floating, log_add_exp);
  binary(r, {"logaddexp2"}, floating, [](Value a, Value b) { return log_add_exp(a * ln2, b * ln2) / ln2; });
  binary(r, {"xlogy.Tensor|Scalar_Self|Scalar_Other"}, floating,
         [](Value x, Value y) { return times_unless_zero(x, log(y), y); });
  binary(r, {"special_xlog1py.default|self_scalar|other_scalar"}, floating,
         [](Value x, Value y) { return times_unless_zero(x, log1p(y), y); });
  unary(r, {"special_entr"}, floating,
        [](Value x) { return where(x < 0, -kInfinity, times_unless_zero(-x, log(x), x)); });
}

void define_statistical(Registry& r) {
  unary(r, "erf", floating, Function::erf);
  unary(r, "erfc", floating, Function::erfc);
  unary(r, "special_erfcx", floating, Function::erfcx);
  unary(r, "special_ndtri", floating, Function::ndtri);
  unary(r, {"erfinv"}, floating,
        [](Value x) { return apply(Function::ndtri, (cast(x, DType::float64) + 1) / 2) / sqrt2; });
  unary(r, {"special_log_ndtr"}, floating, log_normal_cdf);
  unary(r, "lgamma", floating, Function::lgamma);
  unary(r, "digamma", floating, Function::digamma);
  pointwise(r, "polygamma(Tensor self, int n)", floating, polygamma);
  pointwise(r, "mvlgamma(Tensor self, int p)", floating, multivariate_log_gamma);
  binary(r, {"igamma"}, floating, [](Value a, Value x) { return apply(Function::igamma, a, x); });
  binary(r, {"igammac"}, floating, [](Value a, Value x) { return apply(Function::igammac, a, x); });
  binary(r, {"special_zeta.default|self_scalar|other_scalar"}, floating,
         [](Value s, Value q) { return apply(Function::zeta, s, q); });
}

void define_bessel(Registry& r) {
  const auto of_x = [&](const char* name, Function function) {
    pointwise(r, fmt::format("{}(Tensor x)", name), floating,
              [function](X x) { return apply(function, x[0]); });
  };
  of_x("special_airy_ai", Function::airy_ai);
  of_x("special_scaled_modified_bessel_k0", Function::bessel_k0e);
  of_x("special_scaled_modified_bessel_k1", Function::bessel_k1e);
  pointwise(r, "special_spherical_bessel_j0(Tensor x)", floating,
            [](X x) { return where(equal(abs(x[0]), kInfinity), 0, sine_over(x[0])); });
  unary(r, "special_bessel_j0", floating, Function::bessel_j0);
  unary(r, "special_bessel_j1", floating, Function::bessel_j1);
  unary(r, "special_bessel_y0", floating, Function::bessel_y0);
  unary(r, "special_bessel_y1", floating, Function::bessel_y1);
  unary(r, "special_i0e", floating, Function::bessel_i0e);
  unary(r, "special_i1e", floating, Function::bessel_i1e);
  unary(r, {"i0", "special_modified_bessel_i0"}, floating,
        [](Value x) { return apply(Function::bessel_i0e, x) * exp(abs(x)); });
  unary(r, {"special_i1", "special_modified_bessel_i1"}, floating,
        [](Value x) { return apply(Function::bessel_i1e, x) * exp(abs(x)); });
  unary(r, {"special_modified_bessel_k0"}, floating,
        [](Value x) { return apply(Function::bessel_k0e, x) * exp(-x); });
  unary(r, {"special_modified_bessel_k1"}, floating,
        [](Value x) { return apply(Function::bessel_k1e, x) * exp(-x); });
}

void define_polynomials(Registry& r) {
  for (const auto& [name, function] : std::initializer_list<std::pair<std::string_view, Function>>{
           {"chebyshev_polynomial_t", Function::chebyshev_t},
           {"chebyshev_polynomial_u", Function::chebyshev_u},
           {"chebyshev_polynomial_v", Function::chebyshev_v},
           {"chebyshev_polynomial_w", Function::chebyshev_w},
           {"hermite_polynomial_h", Function::hermite_h},
           {"hermite_polynomial_he", Function::hermite_he},
           {"laguerre_polynomial_l", Function::laguerre},
           {"legendre_polynomial_p", Function::legendre}}) {
    const std::string signature = fmt::format("{}.default|x_scalar|n_scalar(Tensor x, Tensor n)", name);
    pointwise(r, "special_" + signature, floating,
              [kind = function](X x) { return apply(kind, x[0], x[1]); });
    if (!name.starts_with("chebyshev")) continue;
    pointwise(r, "special_shifted_" + signature, floating,
              [kind = function](X x) { return apply(kind, x[0] * 2 - 1, x[1]); });
  }
}

}  // namespace

void define_functions(Registry& registry) {
  define_elementary(registry);
  define_statistical(registry);
  define_bessel(registry);
  define_polynomials(registry);
}

}  // namespace dtplan::aten
