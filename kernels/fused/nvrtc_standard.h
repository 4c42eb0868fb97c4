#pragma once

/// NVRTC has no standard library. This stands in for what the kernels' headers use of it.
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;

#define INT64_MIN (-0x7FFFFFFFFFFFFFFFLL - 1)
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)

inline double lgamma_r(double x, int* /*sign*/) { return lgamma(x); }

namespace std {

using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::ceil, ::copysign, ::cos, ::cosh, ::erf;
using ::erfc, ::exp, ::expm1, ::fabs, ::floor, ::fmin, ::fmod, ::ilogb, ::isfinite, ::isinf, ::isnan, ::ldexp;
using ::log, ::log1p, ::memcpy, ::nearbyint, ::nextafter, ::pow, ::signbit, ::sin, ::sinh, ::sqrt, ::tan;
using ::tanh, ::trunc;

inline double cyl_bessel_i(double order, double x) {
  return order == 0 ? cyl_bessel_i0(x) : cyl_bessel_i1(x);
}
// CUDA lacks these, so the functions that call them run on the host.
double cyl_bessel_j(double order, double x);
double cyl_bessel_k(double order, double x);
double cyl_neumann(double order, double x);

namespace numbers {
constexpr double pi = 3.141592653589793;
constexpr double inv_sqrtpi = 0.5641895835477563;
constexpr double sqrt2 = 1.4142135623730951;
constexpr double sqrt3 = 1.7320508075688772;
}  // namespace numbers

}  // namespace std
