#include <numbers>

#include "planner/ops/aten/promotion.h"
#include "planner/ops/tracing/gradient.h"

namespace dtplan::aten {
namespace {

using X = const Operands&;
using enum Promotion;

Value gelu(Value x, const Call& call) {
  const std::string& approximate = call.text("approximate");
  require(approximate == "none" || approximate == "tanh", "approximate must be 'none' or 'tanh', not '{}'",
          approximate);
  if (approximate == "none") return x * 0.5 * (1.0 + erf(x / std::numbers::sqrt2));
  constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * 0.5 * (1.0 + tanh((x + x * x * x * 0.044715) * kSqrtTwoOverPi));
}

Value silu(Value x) { return x * sigmoid(x); }
Value clipped(Value x, Value low, Value high) { return where(x <= low, low, where(x >= high, high, x)); }
Value hard_sigmoid(Value x) { return clipped(x + 3, 0, 6) / 6; }
Value softplus(Value x) { return maximum(x, 0) + log1p(exp(-abs(x))); }

Value elu(Value x, Value alpha, Value scale, Value input_scale) {
  return where(x > 0, x, apply(prim::Function::expm1, where(x > 0, 0, x) * input_scale) * alpha) * scale;
}

Value logit(X operands) {
  const Value x = operands.call.has("eps")
                      ? where(operands[0] < operands[1], operands[1], minimum(operands[0], 1 - operands[1]))
                      : operands[0];
  return log(x / (1 - x));
}

Value logit_backward(X x) {
  const double eps = x.call.real_or("eps", -1);
  const Value slope = x[0] / (x[1] * (1 - x[1]));
  if (eps >= 0) return where((x[1] < eps) | (x[1] > 1 - eps), 0, slope);
  return where((x[1] < 0) | (x[1] > 1), std::numeric_limits<double>::quiet_NaN(), slope);
}

Value prelu(const Call& c) {
  const Value x = c["self"];
  Shape channels(std::max(x.rank() - 1, 0), 1);
  if (!channels.empty()) channels[0] = c["weight"].elements();
  return where(x > 0, x, x * reshape(c["weight"], channels));
}

Value glu(const Call& c) {
  const int64_t dim = c.integer("dim");
  const int64_t size = c["self"].size(dim);
  require(size % 2 == 0, "dim {} has the odd size {}, so it has no halves", dim, size);
  return slice(c["self"], dim, 0, size / 2) * sigmoid(slice(c["self"], dim, size / 2, size));
}

void define_forward(Registry& r) {
  unary(r, {"relu"}, common, [](Value x) { return where(x <= 0, 0, x); });
  unary(r, {"relu6"}, common, [](Value x) { return clipped(x, 0, 6); });
  unary(r, {"sigmoid"}, floating, sigmoid);
  unary(r, {"log_sigmoid"}, floating, [](Value x) { return -softplus(-x); });
  unary(r, {"silu"}, floating, silu);
  unary(r, {"mish"}, floating, [](Value x) { return x * tanh(softplus(x)); });
  unary(r, {"hardsigmoid"}, floating, hard_sigmoid);
  unary(r, {"hardswish"}, floating, [](Value x) { return x * hard_sigmoid(x); });
  unary(r, {"selu"}, floating, [](Value x) { return elu(x, 1.6732632423543772, 1.0507009873554805, 1); });
  pointwise(r, "gelu(Tensor self, str approximate='none')", floating, [](X x) { return gelu(x[0], x.call); });
  pointwise(r, "elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1)", floating,
            [](X x) { return elu(x[0], x[1], x[2], x[3]); });
  pointwise(r, "celu(Tensor self, Scalar alpha=1)", floating,
            [](X x) { return elu(x[0], x[1], 1, 1 / x[1]); });
  pointwise(r, "leaky_relu(Tensor self, Scalar negative_slope=0.01)", floating,
            [](X x) { return where(x[0] > 0, x[0], x[0] * x[1]); });
  pointwise(r, "hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1)", common,
            [](X x) { return where(x[1] > x[2], x[2], clipped(x[0], x[1], x[2])); });
  pointwise(r, "threshold(Tensor self, Scalar threshold, Scalar value)", common,
            [](X x) { return where(x[0] <= x[1], x[2], x[0]); });
  pointwise(r, "hardshrink(Tensor self, Scalar lambd=0.5)", floating,
            [](X x) { return where(abs(x[0]) <= x[1], 0, x[0]); });
  pointwise(r, "softshrink(Tensor self, Scalar lambd=0.5)", floating,
            [](X x) { return x[0] - clipped(x[0], -x[1], x[1]); });
  pointwise(r, "softplus(Tensor self, Scalar beta=1, Scalar threshold=20)", floating,
            [](X x) { return where(x[0] * x[1] > x[2], x[0], softplus(x[0] * x[1]) / x[1]); });
  pointwise(r, "logit(Tensor self, float? eps)", floating, logit);
  r.define("prelu(Tensor self, Tensor weight)", prelu);
  r.define("glu(Tensor self, int dim=-1)", glu);
}

void define_backward(Registry& r) {
  const auto times_slope = [](X x, Value y) {
    return x[0] * pull_back({y}, {full(y.shape(), 1, y.dtype())}, {x[1]})[0];
  };
  pointwise(r, "gelu_backward(Tensor grad_output, Tensor self, str approximate='none')", floating,
            [=](X x) { return times_slope(x, gelu(x[1], x.call)); });
  pointwise(r, "silu_backward(Tensor grad_output, Tensor self)", floating,
            [=](X x) { return times_slope(x, silu(x[1])); });
  pointwise(r, "sigmoid_backward(Tensor grad_output, Tensor output)", floating,
            [](X x) { return x[0] * (x[1] * (1 - x[1])); });
  pointwise(r, "tanh_backward(Tensor grad_output, Tensor output)", floating,
            [](X x) { return x[0] * (1 - x[1] * x[1]); });
  pointwise(r, "threshold_backward(Tensor grad_output, Tensor self, Scalar threshold)", common,
            [](X x) { return where(x[1] <= x[2], 0, x[0]); });
  pointwise(r, "logit_backward(Tensor grad_output, Tensor self, float? eps)", floating, logit_backward);
}

}  // namespace

void define_activations(Registry& registry) {
  define_forward(registry);
  define_backward(registry);
}

}  // namespace dtplan::aten
