#pragma once

#include <cstdint>
#include <iterator>

#include "planner/base/error.h"

namespace dtplan {

inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) throw InputError("{} x {} overflows 64 bits", a, b);
  return product;
}

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) throw InputError("{} + {} overflows 64 bits", a, b);
  return sum;
}

/// For a >= 0 and b > 0.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

/// A container's size as the `int` that ids and dims are counted in.
template <class Container>
constexpr int count(const Container& container) {
  return static_cast<int>(std::size(container));
}

}  // namespace dtplan
