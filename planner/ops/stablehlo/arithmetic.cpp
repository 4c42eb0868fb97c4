#include <cmath>
#include <numbers>

#include "planner/ops/stablehlo/families.h"

namespace dtplan::stablehlo {
namespace {

using prim::Function;
using Unary = std::function<Value(Value)>;
using Binary = std::function<Value(Value, Value)>;

int bits_of(DType dtype) { return 8 * size_of(dtype); }
DType signed_like(DType dtype) {
  return size_of(dtype) == 1   ? DType::int8
         : size_of(dtype) == 2 ? DType::int16
         : size_of(dtype) == 4 ? DType::int32
                               : DType::int64;
}
Value shifted_left(Value x, Value by) { return apply(Function::shift_left, x, by); }
Value shifted_right(Value x, Value by) { return apply(Function::shift_right, x, by); }

/// Its bits in an int64, with zeros above them.
Value low_bits(Value x) {
  const int bits = bits_of(x.dtype());
  const Value wide = cast(is_floating(x.dtype()) ? bitcast(x, signed_like(x.dtype())) : x, DType::int64);
  return bits == 64 ? wide : wide & ((int64_t{1} << bits) - 1);
}
Value from_bits(Value bits, DType dtype) {
  return is_floating(dtype) ? bitcast(cast(bits, signed_like(dtype)), dtype) : cast(bits, dtype);
}

/// A shift by the width or more leaves only what is shifted in.
Binary shift(const Binary& within, bool keeps_sign) {
  return [=](Value x, Value by) {
    const int bits = bits_of(x.dtype());
    const Value amount = low_bits(by);
    const Value is_within = (amount >= 0) & (amount < bits);
    const Value result = within(x, where(is_within, amount, bits - 1));
    return cast(keeps_sign ? result : where(is_within, result, 0), x.dtype());
  };
}

Value logical_shift(Value x, Value by) {
  const Value moved = shifted_right(low_bits(x), by);
  if (bits_of(x.dtype()) < 64) return moved;
  return where(equal(by, 0), moved, moved & shifted_right(INT64_MAX, maximum(by, 1) - 1));
}

Value population(Value bits, int width) {
  const Value each = shifted_right(unsqueeze(bits, -1), iota(width)) & 1;
  Trace::keep_whole(each, -1);
  return sum(each, {-1});
}

Value leading_zeros(Value x) {
  Value smeared = low_bits(x);
  for (int by = 1; by < bits_of(x.dtype()); by *= 2) smeared = smeared | shifted_right(smeared, by);
  return cast(bits_of(x.dtype()) - population(smeared, bits_of(x.dtype())), x.dtype());
}

/// As in XLA, an integer over zero is all ones, and what remains is the dividend.
Value divided(Value a, Value b, bool gives_remainder) {
  if (is_floating(a.dtype())) return gives_remainder ? a % b : a / b;
  const Value is_zero = equal(b, 0);
  const Value safe = where(is_zero, 1, b);
  return gives_remainder ? where(is_zero, a, a % safe) : where(is_zero, ~(a - a), a / safe);
}

Value power(Value base, Value exponent) {
  if (is_floating(base.dtype()) || is_unsigned(base.dtype())) return pow(base, exponent);
  return where((exponent >= 0) | equal(abs(base), 1), pow(base, abs(exponent)), 0);
}

/// Floats saturate at an integer's limits, and NaN is 0.
Value converted(Value x, DType dtype) {
  if (x.dtype() == dtype) return copy(x);
  if (!is_floating(x.dtype()) || is_floating(dtype) || dtype == DType::boolean) return cast(x, dtype);
  const double end = std::ldexp(1.0, bits_of(dtype) - (is_unsigned(dtype) ? 0 : 1));
  const Value wide = cast(x, DType::float64);
  Value inside = maximum(where(wide < end, wide, 0), is_unsigned(dtype) ? 0 : -end);
  if (dtype == DType::uint64) inside = where(inside < 0x1p63, inside, inside - 0x1p64);
  const Value highest = dtype == DType::uint64 ? cast(-1, dtype) : Combiner("minimum", dtype).identity();
  return where(wide >= end, highest, cast(cast(inside, DType::int64), dtype));
}

/// Between widths, the narrow parts lie along one more dim, the lowest first.
Value reinterpreted(Value x, DType dtype) {
  require(x.dtype() != DType::boolean && dtype != DType::boolean, "bools have no bits to convert");
  const int from = bits_of(x.dtype()), to = bits_of(dtype);
  if (from == to) return bitcast(x, dtype);
  const Value places = iota(std::max(from, to) / std::min(from, to)) * std::min(from, to);
  if (to < from) return from_bits(shifted_right(unsqueeze(low_bits(x), -1), places), dtype);
  require(x.rank() > 0 && x.size(-1) == to / from, "the last dim must have {} parts", to / from);
  Trace::keep_whole(x, -1);
  return from_bits(sum(shifted_left(low_bits(x), places), {-1}), dtype);
}

/// Rounds to even in float64's bits, and flushes what the exponent cannot hold.
Value with_precision(const Call& c) {
  constexpr int64_t kMantissa = 52, kExponent = 11;
  const Value x = c["operand"];
  const int64_t exponent = c.integer("exponent_bits"), dropped = kMantissa - c.integer("mantissa_bits");
  require(is_floating(x.dtype()) && exponent >= 1 && dropped <= kMantissa,
          "it takes floats, and an exponent");
  Value wide = cast(x, DType::float64);
  if (dropped > 0) {
    const int64_t unit = int64_t{1} << dropped;
    const Value bits = bitcast(where(is_nan(wide), 0, wide), DType::int64);
    wide = bitcast((bits + (shifted_right(bits, dropped) & 1) + (unit / 2 - 1)) & -unit, DType::float64);
  }
  const int own = x.dtype() == DType::float64                              ? kExponent
                  : size_of(x.dtype()) == 1 || x.dtype() == DType::float16 ? 5
                                                                           : 8;
  if (exponent < own) {
    const int bias = (1 << (exponent - 1)) - 1;
    wide = where(abs(wide) >= std::ldexp(1.0, bias + 1), wide * kInfinity,
                 where(abs(wide) < std::ldexp(1.0, 1 - bias), wide * 0, wide));
  }
  // With no mantissa, there is no NaN.
  return where(is_nan(x), dropped < kMantissa ? x : cast(kInfinity, x.dtype()), cast(wide, x.dtype()));
}

/// Both in the dtype of the one that is a tensor.
std::pair<Value, Value> operands_of(const Call& c) {
  const Value lhs = c["lhs"], rhs = c["rhs"];
  require(lhs.is_literal() || rhs.is_literal() || lhs.type() == rhs.type(), "{} and {} differ",
          to_string(lhs.type()), to_string(rhs.type()));
  const DType dtype = (lhs.is_literal() ? rhs : lhs).dtype();
  return {cast(lhs, dtype), cast(rhs, dtype)};
}

/// An integer that rises from -NaN to NaN, with -0 under 0.
Value total_order(Value x) {
  const Value bits = bitcast(cast(x, DType::float64), DType::int64);
  return where(bits < 0, apply(Function::bitwise_xor, bits, INT64_MAX), bits);
}

Value compared(const Call& c) {
  auto [a, b] = operands_of(c);
  if (c.text("compare_type") == "TOTALORDER") std::tie(a, b) = std::pair(total_order(a), total_order(b));
  const std::string& direction = c.text("comparison_direction");
  if (direction == "EQ" || direction == "NE") return direction == "EQ" ? equal(a, b) : ~equal(a, b);
  if (direction == "LT" || direction == "LE") return direction == "LT" ? a < b : a <= b;
  require(direction == "GT" || direction == "GE", "'{}' is not EQ, NE, LT, LE, GT or GE", direction);
  return direction == "GT" ? a > b : a >= b;
}

void define_unary(Registry& r) {
  const auto define = [&](const char* name, const Unary& function) {
    r.define(fmt::format("{}(Tensor operand)", name), [=](const Call& c) { return function(c["operand"]); });
  };
  // clang-format off
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Function>>{
           {"stablehlo::abs", Function::abs}, {"stablehlo::negate", Function::neg}, {"stablehlo::not", Function::bitwise_not},
           {"stablehlo::ceil", Function::ceil}, {"stablehlo::floor", Function::floor},
           {"stablehlo::round_nearest_even", Function::round}, {"stablehlo::exponential", Function::exp},
           {"stablehlo::exponential_minus_one", Function::expm1}, {"stablehlo::log", Function::log},
           {"stablehlo::log_plus_one", Function::log1p}, {"stablehlo::sqrt", Function::sqrt},
           {"stablehlo::sine", Function::sin}, {"stablehlo::cosine", Function::cos}, {"stablehlo::tan", Function::tan},
           {"stablehlo::tanh", Function::tanh}, {"chlo::tan", Function::tan}, {"chlo::asin", Function::asin},
           {"chlo::acos", Function::acos}, {"chlo::atan", Function::atan}, {"chlo::sinh", Function::sinh},
           {"chlo::cosh", Function::cosh}, {"chlo::asinh", Function::asinh}, {"chlo::acosh", Function::acosh},
           {"chlo::atanh", Function::atanh}, {"chlo::erf", Function::erf}, {"chlo::erfc", Function::erfc},
           {"chlo::lgamma", Function::lgamma}, {"chlo::digamma", Function::digamma},
           {"chlo::bessel_i1e", Function::bessel_i1e}})
    define(name, [function = function](Value x) { return apply(function, x); });
  // clang-format on
  const auto define_wide = [&](const char* name, const Unary& function) {
    define(name, [=](Value x) { return cast(function(widen(x)), x.dtype()); });
  };
  define_wide("stablehlo::rsqrt", [](Value x) { return 1 / sqrt(x); });
  define_wide("stablehlo::logistic", sigmoid);
  define_wide("stablehlo::cbrt", [](Value x) { return apply(Function::copysign, pow(abs(x), 1.0 / 3), x); });
  define_wide("stablehlo::round_nearest_afz", [](Value x) {
    const Value whole = apply(Function::trunc, x);
    return where(abs(x - whole) >= 0.5, whole + sign(x), whole);
  });
  define("chlo::erf_inv", [](Value x) {
    return cast(apply(Function::ndtri, (cast(x, DType::float64) + 1) / 2) / std::numbers::sqrt2, x.dtype());
  });
  define("chlo::square", [](Value x) { return x * x; });
  define("stablehlo::sign", [](Value x) { return where(is_nan(x) | equal(x, 0), x, sign(x)); });
  define("stablehlo::is_finite", [](Value x) { return abs(widen(x)) < kInfinity; });
  define("stablehlo::popcnt",
         [](Value x) { return cast(population(low_bits(x), bits_of(x.dtype())), x.dtype()); });
  define("stablehlo::count_leading_zeros", leading_zeros);
}

void define_binary(Registry& r) {
  const auto define = [&](const char* name, const Binary& function) {
    r.define(fmt::format("{}(Tensor lhs, Tensor rhs)", name), [=](const Call& c) {
      const auto [a, b] = operands_of(c);
      return function(a, b);
    });
  };
  // clang-format off
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Function>>{
           {"stablehlo::subtract", Function::sub}, {"stablehlo::maximum", Function::maximum},
           {"stablehlo::minimum", Function::minimum}, {"stablehlo::and", Function::bitwise_and},
           {"stablehlo::or", Function::bitwise_or}, {"stablehlo::xor", Function::bitwise_xor},
           {"stablehlo::atan2", Function::atan2}, {"chlo::next_after", Function::nextafter}})
    define(name, [function = function](Value a, Value b) { return apply(function, a, b); });
  // clang-format on
  define("stablehlo::add", [](Value a, Value b) { return a.dtype() == DType::boolean ? a | b : a + b; });
  define("stablehlo::multiply", [](Value a, Value b) {
    return apply(a.dtype() == DType::boolean ? Function::bitwise_and : Function::mul, a, b);
  });
  define("stablehlo::divide", [](Value a, Value b) { return divided(a, b, false); });
  define("stablehlo::remainder", [](Value a, Value b) { return divided(a, b, true); });
  define("stablehlo::power", power);
  define("stablehlo::shift_left",
         shift([](Value x, Value by) { return shifted_left(low_bits(x), by); }, false));
  define("stablehlo::shift_right_logical", shift(logical_shift, false));
  define(
      "stablehlo::shift_right_arithmetic",
      shift([](Value x,
               Value by) { return shifted_right(cast(cast(x, signed_like(x.dtype())), DType::int64), by); },
            true));
}

}  // namespace

void define_arithmetic(Registry& r) {
  define_unary(r);
  define_binary(r);
  r.define(
      "stablehlo::compare(Tensor lhs, Tensor rhs, str comparison_direction='LT', str compare_type='NOTYPE')",
      compared);
  r.define("stablehlo::select(Tensor pred, Tensor on_true, Tensor on_false, ScalarType? dtype)",
           [](const Call& c) {
             const DType dtype = c.dtype_or(result_type({c["on_true"], c["on_false"]}));
             return where(c["pred"], cast(c["on_true"], dtype), cast(c["on_false"], dtype));
           });
  r.define("stablehlo::clamp(Tensor min, Tensor operand, Tensor max)", [](const Call& c) {
    const DType dtype = c["operand"].dtype();
    return minimum(maximum(c["operand"], cast(c["min"], dtype)), cast(c["max"], dtype));
  });
  r.define("stablehlo::convert(Tensor operand, ScalarType dtype)",
           [](const Call& c) { return converted(c["operand"], c.dtype_or({})); });
  r.define("stablehlo::bitcast_convert(Tensor operand, ScalarType dtype)",
           [](const Call& c) { return reinterpreted(c["operand"], c.dtype_or({})); });
  r.define("stablehlo::reduce_precision(Tensor operand, int exponent_bits, int mantissa_bits)",
           with_precision);
}

}  // namespace dtplan::stablehlo
