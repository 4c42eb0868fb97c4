#pragma once

#include "kernels/fused/types.h"
#include "kernels/narrow_floats.h"
#include "kernels/philox.h"
#include "kernels/scalar.h"

/// The arithmetic that generated kernels are written in. A value is held in its dtype, widened by number()
/// for each equation and rounded again by as(), so that a fused op gives what its equations would one by one.
namespace dtplan::kernels {

#ifdef __CUDA_ARCH__
inline float number(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
inline Float16 convert(float x, Float16 result) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}
inline BFloat16 convert(float x, BFloat16 result) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}
inline float number(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
#else
inline float number(Float16 x) { return from_float16(x.bits); }
inline Float16 convert(float x, Float16 /*tag*/) { return {to_float16(x)}; }
inline BFloat16 convert(float x, BFloat16 /*tag*/) { return {to_bfloat16(x)}; }
inline float number(BFloat16 x) { return from_bfloat16(x.bits); }
#endif

inline float number(Float8E4M3 x) { return widen(x.bits, FloatFormat{kFloat8E4M3}); }
inline float number(Float8E5M2 x) { return widen(x.bits, FloatFormat{kFloat8E5M2}); }
inline float number(float x) { return x; }
inline double number(double x) { return x; }
inline int64_t number(Bool x) { return x.bits != 0 ? 1 : 0; }
template <class Integer>
int64_t number(Integer x) {
  return x;
}

inline Float8E4M3 convert(float x, Float8E4M3 /*tag*/) {
  return {static_cast<uint8_t>(narrow(x, FloatFormat{kFloat8E4M3}))};
}
inline Float8E5M2 convert(float x, Float8E5M2 /*tag*/) {
  return {static_cast<uint8_t>(narrow(x, FloatFormat{kFloat8E5M2}))};
}

/// A number as an element. A float must go through truncate() on its way to an integer.
template <class T, class Number>
T as(Number x) {
  if constexpr (requires { T::bits; }) {
    if constexpr (requires { convert(0.0F, T{}); }) {
      return convert(static_cast<float>(x), T{});
    } else {
      return {static_cast<uint8_t>(x != 0)};
    }
  } else {
    return static_cast<T>(x);
  }
}

template <class To, class From>
To same_bits(From x) {
  To result;
  std::memcpy(&result, &x, sizeof result);
  return result;
}

inline float add(float a, float b) { return a + b; }
inline float subtract(float a, float b) { return a - b; }
inline float multiply(float a, float b) { return a * b; }
inline float divide(float a, float b) { return a / b; }
inline float truncated_remainder(float a, float b) { return std::fmod(a, b); }
inline float power(float a, float b) {
  return b == 1 ? a : b == 2 ? a * a : b == 3 ? a * a * a : std::pow(a, b);
}
inline float magnitude(float a) { return std::fabs(a); }
inline float negate(float a) { return -a; }
inline float maximum(float a, float b) { return a > b || std::isnan(a) ? a : b; }
inline float minimum(float a, float b) { return a < b || std::isnan(a) ? a : b; }

inline int64_t common_divisor(int64_t x, int64_t y) {
  auto a = static_cast<uint64_t>(magnitude(x));
  for (auto b = static_cast<uint64_t>(magnitude(y)); b != 0;) {
    const uint64_t rest = a % b;
    a = b;
    b = rest;
  }
  return static_cast<int64_t>(a);
}

/// One level of turning a global index into a local one. A negative `rest` means that it is not held here.
inline void descend(int64_t& rest, int64_t& local, int64_t count, int64_t stride) {
  local = local * count + rest / stride;
  rest = rest < 0 || rest / stride >= count ? -1 : rest % stride;
}

/// Fills in a gpu::IndexFault. Threads may race, but only to write what would be right alone.
template <class Pointer>
void report(Pointer fault, int64_t index, int64_t size) {
  store(fault, 0, Pack<int64_t, 1>{{1}});
  store(fault, 1, Pack<int64_t, 1>{{index}});
  store(fault, 2, Pack<int64_t, 1>{{size}});
}

}  // namespace dtplan::kernels

#define EACH_LANE _Pragma("unroll") for (Index lane = 0; lane < kLanes; ++lane)
