#include <cmath>
#include <numbers>

#include "planner/ops/aten/promotion.h"

namespace dtplan::aten {
namespace {

using prim::Function;
using X = const Operands&;
using enum Promotion;

/// Python's %, whose result has the divisor's sign.
Value remainder(Value a, Value b) {
  const Value rest = a % b;
  return where(~equal(rest, 0) & ~equal(rest < 0, b < 0), rest + b, rest);
}

Value floor_divide(Value a, Value b) {
  const Value quotient = (a - remainder(a, b)) / b;
  return is_floating(a.dtype()) ? where(equal(b, 0), a / b, apply(Function::round, quotient)) : quotient;
}

Value divide_with_mode(const Call& c) {
  const DType promoted = result_type({c["self"], c["other"]});
  const DType dtype = c.has("rounding_mode") ? promoted : floating_type(promoted);
  const Value a = cast(c["self"], compute_type(dtype));
  const Value b = cast(c["other"], compute_type(dtype));
  if (!c.has("rounding_mode")) return cast(a / b, dtype);
  const std::string& mode = c.text("rounding_mode");
  require(mode == "floor" || mode == "trunc", "rounding_mode must be 'floor' or 'trunc', not '{}'", mode);
  return cast(mode == "floor" ? floor_divide(a, b) : apply(Function::trunc, a / b), dtype);
}

Value clamp(X x) {
  const Value raised = x.call.has("min") ? maximum(x[0], x[1]) : x[0];
  return x.call.has("max") ? minimum(raised, x.values.back()) : raised;
}

Value nan_to_num(const Call& c) {
  const Value x = c["self"];
  if (!is_floating(x.dtype())) return copy(x);
  double largest =
      x.dtype() == DType::float64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  if (is_half(x.dtype())) largest = x.dtype() == DType::float16 ? 65504 : 0x1.fep127;
  const Value finite = where(equal(x, kInfinity), c.real_or("posinf", largest),
                             where(equal(x, -kInfinity), c.real_or("neginf", -largest), x));
  return where(is_nan(x), c.real_or("nan", 0), finite);
}

Results frexp(const Call& c) {
  const Value x = cast(c["self"], DType::float64);
  const Value guess = floor(log(abs(x)) / std::numbers::ln2);
  // The logarithm may be rounded across a power of two.
  const Value scaled = abs(x) / pow(2.0, guess);
  const Value exponent = where(equal(x, 0) | ~(abs(x) < kInfinity), 0,
                               guess + cast(scaled >= 1, DType::float64) + cast(scaled >= 2, DType::float64));
  return {cast(x / pow(2.0, exponent), c["self"].dtype()), cast(exponent, DType::int32)};
}

void define_arithmetic(Registry& r) {
  for (const char* name : {"sub", "subtract"}) {
    pointwise(r, fmt::format("{}.Tensor|Scalar(Tensor self, Tensor other, Scalar alpha=1)", name), common,
              [](X x) { return x[0] - x[1] * x[2]; });
  }
  pointwise(r, "add.Tensor|Scalar(Tensor self, Tensor other, Scalar alpha=1)", common,
            [](X x) { return x[0] + x[1] * x[2]; });
  pointwise(r, "rsub.Tensor|Scalar(Tensor self, Tensor other, Scalar alpha=1)", common,
            [](X x) { return x[1] - x[0] * x[2]; });
  binary(r, {"mul.Tensor|Scalar", "multiply.Tensor|Scalar"}, common, operator*);
  binary(r, {"div.Tensor|Scalar", "true_divide.Tensor|Scalar"}, floating, operator/);
  r.define("div.Tensor_mode|Scalar_mode(Tensor self, Tensor other, str? rounding_mode)", divide_with_mode);
  binary(r, {"floor_divide.default|Scalar"}, common, floor_divide);
  binary(r, {"fmod.Tensor|Scalar"}, common, operator%);
  binary(r, {"remainder.Tensor|Scalar|Scalar_Tensor"}, common, remainder);
  binary(r, {"gcd"}, common, [](Value a, Value b) { return apply(Function::gcd, a, b); });
  binary(r, {"lcm"}, common, [](Value a, Value b) { return abs(a / apply(Function::gcd, a, b) * b); });
  unary(r, "neg", common, Function::neg);
  unary(r, "abs", common, Function::abs);
  unary(r, {"square"}, common, [](Value x) { return x * x; });
  unary(r, {"reciprocal"}, floating, [](Value x) { return 1.0 / x; });
  unary(r, {"conj_physical"}, common, [](Value x) { return x; });
  unary(r, {"deg2rad"}, floating, [](Value x) { return x * (std::numbers::pi / 180); });
  unary(r, {"rad2deg"}, floating, [](Value x) { return x * (180 / std::numbers::pi); });
  pointwise(r, "pow.Tensor_Scalar|Tensor_Tensor|Scalar(Tensor self, Tensor exponent)", common,
            [](X x) { return is_constant(x[1], 2) ? x[0] * x[0] : pow(x[0], x[1]); });
  r.define("float_power.Tensor_Tensor|Tensor_Scalar|Scalar(Tensor self, Tensor exponent)", [](const Call& c) {
    return pow(cast(c["self"], DType::float64), cast(c["exponent"], DType::float64));
  });
  binary(r, {"ldexp.Tensor"}, floating, [](Value a, Value b) { return a * pow(2.0, b); });
  pointwise(r, "addcmul(Tensor self, Tensor tensor1, Tensor tensor2, Scalar value=1)", common,
            [](X x) { return x[0] + x[1] * x[2] * x[3]; });
  pointwise(r, "addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, Scalar value=1)", floating,
            [](X x) { return x[0] + x[1] / x[2] * x[3]; });
  pointwise(r, "lerp.Scalar|Tensor(Tensor self, Tensor end, Tensor weight)", floating,
            [](X x) { return x[0] + (x[1] - x[0]) * x[2]; });
}

void define_rounding(Registry& r) {
  unary(r, "floor", common, Function::floor);
  unary(r, "ceil", common, Function::ceil);
  unary(r, "trunc", common, Function::trunc);
  unary(r, "round", common, Function::round);
  pointwise(r, "round.decimals(Tensor self, int decimals)", common, [](X x) {
    const double scale = std::pow(10.0, std::abs(x.call.real("decimals")));
    return x.call.real("decimals") < 0 ? apply(Function::round, x[0] / scale) * scale
                                       : apply(Function::round, x[0] * scale) / scale;
  });
  unary(r, {"frac"}, common, [](Value x) { return x - apply(Function::trunc, x); });
  unary(r, {"sign", "sgn"}, common, sign);
  unary(r, {"signbit"}, compare, [](Value x) { return apply(Function::copysign, 1.0, x) < 0; });
  unary(r, {"angle"}, floating,
        [](Value x) { return where(is_nan(x), x, cast(x < 0, x.dtype()) * std::numbers::pi); });
  binary(r, {"copysign.Tensor|Scalar"}, floating,
         [](Value a, Value b) { return apply(Function::copysign, a, b); });
  r.define("_neg_view(Tensor self)", [](const Call& c) { return -c["self"]; });
  // Of complex numbers that are held as pairs of reals, along the last dim.
  r.define("dtplan::complex_mul(Tensor self, Tensor other)", [](const Call& c) {
    const Value x = c["self"];
    const Value y = c["other"];
    require(x.size(-1) == 2 && y.size(-1) == 2, "the last dim of both must have size 2");
    const auto real = [](Value pairs) { return slice(pairs, -1, 0, 1); };
    const auto imaginary = [](Value pairs) { return slice(pairs, -1, 1, 2); };
    return concat(
        {real(x) * real(y) - imaginary(x) * imaginary(y), real(x) * imaginary(y) + imaginary(x) * real(y)},
        -1);
  });
  r.define("nextafter(Tensor self, Tensor other)",
           [](const Call& c) { return apply(Function::nextafter, c["self"], c["other"]); });
  r.define("frexp.Tensor(Tensor self)", frexp);
  r.define("nan_to_num(Tensor self, float? nan, float? posinf, float? neginf)", nan_to_num);
}

void define_selection(Registry& r) {
  binary(r, {"maximum", "max.other"}, common, maximum);
  binary(r, {"minimum", "min.other"}, common, minimum);
  binary(r, {"fmax"}, common, [](Value a, Value b) { return where(is_nan(b) | (a > b), a, b); });
  binary(r, {"fmin"}, common, [](Value a, Value b) { return where(is_nan(b) | (a < b), a, b); });
  pointwise(r, "clamp.default|Tensor(Tensor self, Tensor? min, Tensor? max)", common, clamp);
  pointwise(r, "clip.default|Tensor(Tensor self, Tensor? min, Tensor? max)", common, clamp);
  pointwise(r, "clamp_min.default|Tensor(Tensor self, Tensor min)", common, clamp);
  pointwise(r, "clamp_max.default|Tensor(Tensor self, Tensor max)", common, clamp);
  pointwise(r, "heaviside(Tensor self, Tensor values)", common,
            [](X x) { return where(equal(x[0], 0), x[1], x[0] > 0); });
  r.define("where.self|ScalarSelf|ScalarOther|Scalar(Tensor condition, Tensor self, Tensor other)",
           [](const Call& c) { return where(c["condition"], c["self"], c["other"]); });
  r.define("masked_fill.Scalar|Tensor(Tensor self, Tensor mask, Tensor value)",
           [](const Call& c) { return where(c["mask"], cast(c["value"], c["self"].dtype()), c["self"]); });
}

Value truth(Value x) { return cast(x, DType::boolean); }

void define_logic(Registry& r) {
  binary(r, {"eq.Tensor|Scalar"}, compare, equal);
  binary(r, {"ne.Tensor|Scalar"}, compare, [](Value a, Value b) { return ~equal(a, b); });
  binary(r, {"lt.Tensor|Scalar"}, compare, operator<);
  binary(r, {"le.Tensor|Scalar"}, compare, operator<=);
  binary(r, {"gt.Tensor|Scalar"}, compare, operator>);
  binary(r, {"ge.Tensor|Scalar"}, compare, operator>=);
  unary(r, {"isnan"}, compare, is_nan);
  unary(r, {"isinf"}, compare, [](Value x) { return equal(abs(x), kInfinity); });
  unary(r, {"isfinite"}, compare, [](Value x) { return abs(x) < kInfinity; });
  unary(r, {"isposinf"}, compare, [](Value x) { return equal(x, kInfinity); });
  unary(r, {"isneginf"}, compare, [](Value x) { return equal(x, -kInfinity); });
  unary(r, {"logical_not"}, compare, [](Value x) { return ~truth(x); });
  binary(r, {"logical_and"}, compare, [](Value a, Value b) { return truth(a) & truth(b); });
  binary(r, {"logical_or"}, compare, [](Value a, Value b) { return truth(a) | truth(b); });
  binary(r, {"logical_xor"}, compare, [](Value a, Value b) { return ~equal(truth(a), truth(b)); });
  unary(r, "bitwise_not", common, Function::bitwise_not);
  binary(r, {"bitwise_and.Tensor|Scalar|Scalar_Tensor", "__and__.Tensor|Scalar"}, common, operator&);
  binary(r, {"bitwise_or.Tensor|Scalar|Scalar_Tensor", "__or__.Tensor|Scalar"}, common, operator|);
  binary(r, {"bitwise_xor.Tensor|Scalar|Scalar_Tensor", "__xor__.Tensor|Scalar"}, common,
         [](Value a, Value b) { return apply(Function::bitwise_xor, a, b); });
  binary(r, {"bitwise_left_shift.Tensor|Tensor_Scalar|Scalar_Tensor", "__lshift__.Tensor|Scalar"}, common,
         [](Value a, Value b) { return apply(Function::shift_left, a, b); });
  binary(r, {"bitwise_right_shift.Tensor|Tensor_Scalar|Scalar_Tensor", "__rshift__.Tensor|Scalar"}, common,
         [](Value a, Value b) { return apply(Function::shift_right, a, b); });
}

Value converted(const Call& c) {
  const DType dtype = c.dtype_or(c["self"].dtype());
  return dtype == c["self"].dtype() && c.flag("copy") ? copy(c["self"]) : cast(c["self"], dtype);
}

void define_copies(Registry& r) {
  r.define("clone(Tensor self)", {OpKind::clone}, [](const Call& c) { return copy(c["self"]); });
  r.define("lift_fresh_copy(Tensor self)", [](const Call& c) { return copy(c["self"]); });
  r.define("_to_copy(Tensor self, ScalarType? dtype, bool copy=True)", converted);
  r.define("to.dtype|device|dtype_layout(Tensor self, ScalarType? dtype, bool copy=False)",
           {.may_return_self = true}, converted);
  r.define("type_as(Tensor self, Tensor other)", {.may_return_self = true},
           [](const Call& c) { return cast(c["self"], c["other"].dtype()); });
  r.define("copy(Tensor self, Tensor src)", [](const Call& c) {
    return copy(cast(broadcast_to(c["src"], c["self"].shape()), c["self"].dtype()));
  });
}

}  // namespace

void define_pointwise(Registry& registry) {
  define_arithmetic(registry);
  define_rounding(registry);
  define_selection(registry);
  define_logic(registry);
  define_copies(registry);
}

}  // namespace dtplan::aten
