#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/portable.h"

/// The 16-bit and 8-bit floats, as bit patterns. Narrowing rounds to the nearest, and ties to even.
namespace dtplan::kernels {

DTPLAN_SHARED float from_bfloat16(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value = 0;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

DTPLAN_SHARED uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  uint32_t wide = 0;
  std::memcpy(&wide, &value, sizeof wide);
  return static_cast<uint16_t>((wide + 0x7FFF + (wide >> 16 & 1)) >> 16);
}

struct FloatFormat {
  int exponent_bits, fraction_bits;
  /// Without infinities, only the last bit pattern is NaN, and what is too large becomes the largest number.
  bool has_infinity;
};
constexpr FloatFormat kFloat16{5, 10, true};
constexpr FloatFormat kFloat8E5M2{5, 2, true};
constexpr FloatFormat kFloat8E4M3{4, 3, false};

DTPLAN_SHARED float widen(int bits, FloatFormat format) {
  const int one = 1 << format.fraction_bits;
  const int sign = one << format.exponent_bits;
  const int pattern = bits & (sign - 1);
  const int bias = (1 << (format.exponent_bits - 1)) - 1;
  const int steps = pattern < one ? 2 * pattern : one + pattern % one;
  float magnitude = std::ldexp(static_cast<float>(steps), pattern / one - bias - format.fraction_bits);
  if (format.has_infinity && pattern >= sign - one) magnitude = pattern == sign - one ? INFINITY : NAN;
  if (pattern == sign - 1) magnitude = NAN;
  return (bits & sign) != 0 ? -magnitude : magnitude;
}

DTPLAN_SHARED int narrow(float value, FloatFormat format) {
  const int one = 1 << format.fraction_bits;
  const int sign = one << format.exponent_bits;
  if (std::isnan(value)) return sign - 1;
  const int least_exponent = 2 - (1 << (format.exponent_bits - 1));
  const float magnitude = std::fmin(std::fabs(value), 0x1p30F);
  const int exponent = magnitude < std::ldexp(1.0F, least_exponent) ? least_exponent : std::ilogb(magnitude);
  // A fraction that rounds up to the next power of two carries into the exponent, as it should.
  const int pattern =
      (exponent - least_exponent) * one +
      static_cast<int>(std::nearbyint(std::ldexp(magnitude, format.fraction_bits - exponent)));
  const int largest = format.has_infinity ? sign - one : sign - 2;
  return (std::signbit(value) ? sign : 0) | (pattern < largest ? pattern : largest);
}

DTPLAN_SHARED float from_float16(uint16_t bits) { return widen(bits, kFloat16); }
DTPLAN_SHARED uint16_t to_float16(float value) { return static_cast<uint16_t>(narrow(value, kFloat16)); }

}  // namespace dtplan::kernels
