#include "planner/ops/aten/promotion.h"

namespace dtplan::aten {
namespace {

using prim::Function;
using X = const Operands&;

void unary(Registry& registry, std::string_view name, Promotion promotion, Function function) {
  pointwise(registry, fmt::format("{}(Tensor self)", name), promotion,
            [function](X x) { return apply(function, x[0]); });
}

void binary(Registry& registry, std::string_view name, Promotion promotion, Value (*formula)(Value, Value)) {
  pointwise(registry, fmt::format("{}(Tensor self, Tensor other)", name), promotion,
            [formula](X x) { return formula(x[0], x[1]); });
}

void define_arithmetic(Registry& r) {
  using enum Promotion;
  pointwise(r, "add.Tensor|Scalar(Tensor self, Tensor other, Scalar alpha=1)", common,
            [](X x) { return x[0] + x[1] * x[2]; });
  pointwise(r, "sub.Tensor|Scalar(Tensor self, Tensor other, Scalar alpha=1)", common,
            [](X x) { return x[0] - x[1] * x[2]; });
  pointwise(r, "rsub.Tensor|Scalar(Tensor self, Tensor other, Scalar alpha=1)", common,
            [](X x) { return x[1] - x[0] * x[2]; });
  binary(r, "mul.Tensor|Scalar", common, operator*);
  binary(r, "div.Tensor|Scalar", floating, operator/);
  binary(r, "maximum", common, maximum);
  binary(r, "minimum", common, minimum);
  binary(r, "max.other", common, maximum);
  binary(r, "min.other", common, minimum);
  unary(r, "neg", common, Function::neg);
  unary(r, "abs", common, Function::abs);
  pointwise(r, "pow.Tensor_Scalar|Tensor_Tensor|Scalar(Tensor self, Tensor exponent)", common,
            [](X x) { return is_constant(x[1], 2) ? x[0] * x[0] : pow(x[0], x[1]); });
  pointwise(r, "clamp.default|Tensor(Tensor self, Tensor? min, Tensor? max)", common, [](X x) {
    const Value raised = x.call.has("min") ? maximum(x[0], x[1]) : x[0];
    return x.call.has("max") ? minimum(raised, x.values.back()) : raised;
  });
}

void define_functions(Registry& r) {
  using enum Promotion;
  unary(r, "cos", floating, Function::cos);
  unary(r, "erf", floating, Function::erf);
  unary(r, "exp", floating, Function::exp);
  unary(r, "log", floating, Function::log);
  unary(r, "sin", floating, Function::sin);
  unary(r, "sqrt", floating, Function::sqrt);
  unary(r, "tanh", floating, Function::tanh);
  pointwise(r, "rsqrt(Tensor self)", floating, [](X x) { return 1.0 / sqrt(x[0]); });
  pointwise(r, "reciprocal(Tensor self)", floating, [](X x) { return 1.0 / x[0]; });
}

void define_logic(Registry& r) {
  using enum Promotion;
  binary(r, "eq.Tensor|Scalar", compare, equal);
  binary(r, "ne.Tensor|Scalar", compare, [](Value a, Value b) { return ~equal(a, b); });
  binary(r, "lt.Tensor|Scalar", compare, operator<);
  binary(r, "le.Tensor|Scalar", compare, operator<=);
  binary(r, "gt.Tensor|Scalar", compare, operator>);
  binary(r, "ge.Tensor|Scalar", compare, operator>=);
  binary(r, "bitwise_and.Tensor|Scalar", common, operator&);
  binary(r, "__and__.Tensor|Scalar", common, operator&);
  binary(r, "bitwise_or.Tensor|Scalar", common, operator|);
  binary(r, "__or__.Tensor|Scalar", common, operator|);
  unary(r, "bitwise_not", common, Function::bitwise_not);
  r.define("where.self|ScalarSelf|ScalarOther|Scalar(Tensor condition, Tensor self, Tensor other)",
           [](const Call& c) { return where(c["condition"], c["self"], c["other"]); });
  r.define("masked_fill.Scalar|Tensor(Tensor self, Tensor mask, Tensor value)",
           [](const Call& c) { return where(c["mask"], cast(c["value"], c["self"].dtype()), c["self"]); });
}

Value converted(const Call& c) {
  const DType dtype = c.dtype_or(c["self"].dtype());
  return dtype == c["self"].dtype() && c.flag("copy") ? copy(c["self"]) : cast(c["self"], dtype);
}

void define_copies(Registry& r) {
  r.define("clone(Tensor self)", [](const Call& c) { return copy(c["self"]); });
  r.define("_to_copy(Tensor self, ScalarType? dtype, bool copy=True)", converted);
  r.define("to.dtype|device|dtype_layout(Tensor self, ScalarType? dtype, bool copy=False)", converted);
  r.define("type_as(Tensor self, Tensor other)",
           [](const Call& c) { return cast(c["self"], c["other"].dtype()); });
}

}  // namespace

void define_pointwise(Registry& registry) {
  define_arithmetic(registry);
  define_functions(registry);
  define_logic(registry);
  define_copies(registry);
}

}  // namespace dtplan::aten
