#include <numbers>

#include "planner/ops/aten/promotion.h"

namespace dtplan::aten {
namespace {

using X = const Operands&;

Value gelu(X operands) {
  const Value x = operands[0];
  const std::string& approximate = operands.call.text("approximate");
  require(approximate == "none" || approximate == "tanh", "approximate must be 'none' or 'tanh', not '{}'",
          approximate);
  if (approximate == "none") return x * 0.5 * (1.0 + erf(x / std::numbers::sqrt2));
  constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * 0.5 * (1.0 + tanh((x + x * x * x * 0.044715) * kSqrtTwoOverPi));
}

}  // namespace

void define_activations(Registry& registry) {
  using enum Promotion;
  pointwise(registry, "relu(Tensor self)", common, [](X x) { return maximum(x[0], 0); });
  pointwise(registry, "sigmoid(Tensor self)", floating, [](X x) { return sigmoid(x[0]); });
  pointwise(registry, "silu(Tensor self)", floating, [](X x) { return x[0] * sigmoid(x[0]); });
  pointwise(registry, "gelu(Tensor self, str approximate='none')", floating, gelu);
}

}  // namespace dtplan::aten
