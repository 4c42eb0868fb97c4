#include "planner/ops/tracing/elementwise.h"

#include <array>
#include <cmath>

namespace dtplan {
namespace {

using prim::Function;

int category(DType dtype) {
  if (is_floating(dtype)) return 2;
  return dtype == DType::boolean ? 0 : 1;
}

double number_in(const prim::Constant& constant, DType dtype) {
  return is_floating(dtype) ? constant.real : static_cast<double>(constant.integer);
}

/// Literals are converted while tracing, so that they are rounded once and integers stay exact.
Value cast_literal(Value x, DType dtype) {
  prim::Constant constant = *x.equation().as<prim::Constant>();
  constant.real = number_in(constant, x.dtype());
  if (dtype == DType::boolean) {
    constant.integer = constant.real != 0 ? 1 : 0;
  } else if (is_floating(x.dtype()) && !is_floating(dtype)) {
    if (!(std::abs(constant.real) < 9.2e18))
      throw InputError("{} does not fit in {}", constant.real, to_string(dtype));
    constant.integer = static_cast<int64_t>(constant.real);
  }
  return Value::emit(constant, {}, {{}, dtype});
}

bool needs_floating(Function function) {
  return (function >= Function::exp && function < Function::add) ||
         (function >= Function::atan2 && function <= Function::nextafter);
}

DType operand_type(Function function, const std::vector<Value>& operands) {
  const DType dtype = result_type(operands);
  const bool bitwise = function == Function::bitwise_not ||
                       (function >= Function::bitwise_and && function <= Function::shift_right);
  if (bitwise && is_floating(dtype)) {
    throw InputError("a bitwise operation needs integers or bools, not {}", to_string(dtype));
  }
  return needs_floating(function) ? floating_type(dtype) : dtype;
}

/// Backends compute in int64, where the upper half of uint64 is negative. This has uint64's order.
Value in_signed_order(Value x) { return apply(Function::bitwise_xor, cast(x, DType::int64), INT64_MIN); }

/// For the functions that depend on the sign. Nothing for the others, which wrap around alike.
std::optional<Value> on_uint64(Function function, Value a, Value b) {
  if (function == Function::lt || function == Function::le)
    return apply(function, in_signed_order(a), in_signed_order(b));
  if (function == Function::maximum) return where(a < b, b, a);
  if (function == Function::minimum) return where(a < b, a, b);
  if (function == Function::div || function == Function::fmod || function == Function::gcd ||
      function == Function::shift_right)
    throw InputError("uint64 cannot be divided or shifted right; cast it to int64 first");
  return std::nullopt;
}

}  // namespace

DType result_type(const std::vector<Value>& values) {
  // Tensors with dims, tensors without, literals. A later tier counts only if it is of a higher category.
  std::array<std::optional<DType>, 3> tiers;
  for (const Value& value : values) {
    std::optional<DType>& tier = tiers[value.is_literal() ? 2 : static_cast<int>(value.rank() == 0)];
    const DType dtype = value.is_literal() && is_floating(value.dtype()) ? DType::float32 : value.dtype();
    tier = promote(tier.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& tier : tiers) {
    if (tier && (!result || category(*tier) > category(*result))) result = tier;
  }
  return result.value_or(DType::float32);
}

DType floating_type(DType dtype) { return is_floating(dtype) ? dtype : DType::float32; }

Value cast(Value x, DType dtype) {
  if (x.is_literal()) return cast_literal(x, dtype);
  if (x.dtype() == DType::uint64 && is_floating(dtype)) {
    const Value wrapped = cast(cast(x, DType::int64), DType::float64);
    return cast(where(wrapped < 0, wrapped + 0x1p64, wrapped), dtype);
  }
  return x.dtype() == dtype ? x : Value::emit(prim::Cast{}, {x}, {x.shape(), dtype});
}

Value widen(Value x) { return cast(x, compute_type(x.dtype())); }
Value copy(Value x) { return Value::emit(prim::Cast{}, {x}, x.type()); }

Value apply(Function function, Value x) {
  const DType dtype = operand_type(function, {x});
  return Value::emit(prim::Map{function}, {cast(x, dtype)}, {x.shape(), dtype});
}

Value apply(Function function, Value a, Value b) {
  const DType dtype = operand_type(function, {a, b});
  if (dtype == DType::uint64) {
    if (const std::optional<Value> result = on_uint64(function, cast(a, dtype), cast(b, dtype)))
      return *result;
  }
  return Value::emit(
      prim::Map{function}, {cast(a, dtype), cast(b, dtype)},
      {broadcast_shapes(a.shape(), b.shape()), function >= Function::eq ? DType::boolean : dtype});
}

Value where(Value condition, Value if_true, Value if_false) {
  const DType dtype = result_type({if_true, if_false});
  const Shape shape =
      broadcast_shapes(condition.shape(), broadcast_shapes(if_true.shape(), if_false.shape()));
  return Value::emit(prim::Map{Function::where},
                     {cast(condition, DType::boolean), cast(if_true, dtype), cast(if_false, dtype)},
                     {shape, dtype});
}

Value operator-(Value x) { return apply(Function::neg, x); }
Value operator~(Value x) { return apply(Function::bitwise_not, x); }
Value operator&(Value a, Value b) { return apply(Function::bitwise_and, a, b); }
Value operator|(Value a, Value b) { return apply(Function::bitwise_or, a, b); }
Value operator+(Value a, Value b) { return apply(Function::add, a, b); }
Value operator-(Value a, Value b) { return apply(Function::sub, a, b); }
Value operator*(Value a, Value b) {
  return is_constant(b, 1) && result_type({a, b}) == a.dtype() ? a : apply(Function::mul, a, b);
}
Value operator/(Value a, Value b) { return apply(Function::div, a, b); }
Value operator%(Value a, Value b) { return apply(Function::fmod, a, b); }
Value operator<(Value a, Value b) { return apply(Function::lt, a, b); }
Value operator<=(Value a, Value b) { return apply(Function::le, a, b); }
Value operator>(Value a, Value b) { return b < a; }
Value operator>=(Value a, Value b) { return b <= a; }
Value equal(Value a, Value b) { return apply(Function::eq, a, b); }
Value is_nan(Value x) { return ~equal(x, x); }

Value bitcast(Value x, DType dtype) {
  if (size_of(dtype) != size_of(x.dtype()))
    throw InputError("{} can be viewed only as a dtype of its own size", to_string(x.dtype()));
  return Value::emit(prim::Bitcast{}, {x}, {x.shape(), dtype});
}

Value sign(Value x) {
  return x.dtype() == DType::boolean ? x : cast(x > 0, x.dtype()) - cast(x < 0, x.dtype());
}
Value floor(Value x) { return apply(Function::floor, x); }
Value log1p(Value x) { return apply(Function::log1p, x); }
Value abs(Value x) { return apply(Function::abs, x); }
Value exp(Value x) { return apply(Function::exp, x); }
Value log(Value x) { return apply(Function::log, x); }
Value sqrt(Value x) { return apply(Function::sqrt, x); }
Value tanh(Value x) { return apply(Function::tanh, x); }
Value erf(Value x) { return apply(Function::erf, x); }
Value sigmoid(Value x) {
  const Value small = exp(where(x < 0, x, -x));  // Never overflows, which would make the gradient NaN.
  return where(x < 0, small, 1) / (small + 1);
}
Value pow(Value base, Value exponent) { return apply(Function::pow, base, exponent); }
Value maximum(Value a, Value b) { return apply(Function::maximum, a, b); }
Value minimum(Value a, Value b) { return apply(Function::minimum, a, b); }

bool is_constant(Value x, double number) {
  const auto* constant = x.equation().as<prim::Constant>();
  return constant != nullptr && number_in(*constant, x.dtype()) == number;
}

}  // namespace dtplan
