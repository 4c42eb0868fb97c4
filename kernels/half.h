#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/portable.h"

/// The 16-bit floats, as bit patterns. Narrowing rounds to the nearest, and ties to even.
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

DTPLAN_SHARED float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float magnitude =
      std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : 1024 + fraction), exponent - 25);
  if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

DTPLAN_SHARED uint16_t to_float16(float value) {
  if (std::isnan(value)) return 0x7E00;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520) return static_cast<uint16_t>(sign | 0x7C00);
  const int exponent = magnitude < 0x1p-14F ? -14 : std::ilogb(magnitude);
  // A fraction that rounds up to 2048 carries into the exponent, as it should.
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return static_cast<uint16_t>(sign | (((exponent + 14) << 10) + steps));
}

}  // namespace dtplan::kernels
