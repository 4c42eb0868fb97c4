#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/portable.h"

/// Arithmetic on single numbers, defined for every input: integers wrap around, and NaN propagates.
namespace dtplan::kernels {

DTPLAN_SHARED double add(double a, double b) { return a + b; }
DTPLAN_SHARED double subtract(double a, double b) { return a - b; }
DTPLAN_SHARED double multiply(double a, double b) { return a * b; }
DTPLAN_SHARED double divide(double a, double b) { return a / b; }
DTPLAN_SHARED double truncated_remainder(double a, double b) { return std::fmod(a, b); }
DTPLAN_SHARED double power(double a, double b) { return std::pow(a, b); }
DTPLAN_SHARED double magnitude(double a) { return std::fabs(a); }
DTPLAN_SHARED double negate(double a) { return -a; }
DTPLAN_SHARED double maximum(double a, double b) { return a > b || std::isnan(a) ? a : b; }
DTPLAN_SHARED double minimum(double a, double b) { return a < b || std::isnan(a) ? a : b; }

DTPLAN_SHARED int64_t add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}
DTPLAN_SHARED int64_t subtract(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
}
DTPLAN_SHARED int64_t multiply(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}
DTPLAN_SHARED int64_t negate(int64_t a) { return subtract(int64_t{0}, a); }
DTPLAN_SHARED int64_t magnitude(int64_t a) { return a < 0 ? negate(a) : a; }
DTPLAN_SHARED int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }
DTPLAN_SHARED int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }

/// Dividing by zero gives zero.
DTPLAN_SHARED int64_t divide(int64_t a, int64_t b) { return b == 0 || b == -1 ? multiply(a, b) : a / b; }
DTPLAN_SHARED int64_t truncated_remainder(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

DTPLAN_SHARED int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64_t result = 1;
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, base = multiply(base, base)) {
    if ((bits & 1) != 0) result = multiply(result, base);
  }
  return result;
}

DTPLAN_SHARED int64_t shift_left(int64_t a, int64_t b) {
  return b < 0 || b > 63 ? 0 : static_cast<int64_t>(static_cast<uint64_t>(a) << b);
}
DTPLAN_SHARED int64_t shift_right(int64_t a, int64_t b) { return a >> (b < 0 || b > 63 ? 63 : b); }

/// What does not fit becomes the least integer, as on x86.
DTPLAN_SHARED int64_t truncate(double a) {
  return std::fabs(a) < 0x1p63 ? static_cast<int64_t>(a) : INT64_MIN;
}

}  // namespace dtplan::kernels
