#pragma once

#include <cmath>
#include <numbers>

/// Special functions in double precision, defined for every input.
namespace dtplan::kernels {

constexpr double kPi = std::numbers::pi;

inline double log_gamma(double x) {
  int sign = 0;  // std::lgamma writes this to a global, which ranks would race on.
  return ::lgamma_r(x, &sign);
}

/// exp(x^2) erfc(x). Far out, where the product would be infinity times zero, by its continued fraction.
inline double erfcx(double x) {
  if (!(x > 20)) return std::exp(x * x) * std::erfc(x);
  double tail = x;
  for (int k = 12; k >= 1; --k) tail = x + k / 2.0 / tail;
  return std::numbers::inv_sqrtpi / tail;
}

/// The inverse of the normal distribution's CDF, by Newton's method on the logarithm of the nearer tail.
inline double ndtri(double p) {
  if (!(p > 0 && p < 1)) return p == 0 || p == 1 ? std::copysign(INFINITY, p - 0.5) : NAN;
  const double wanted = std::log(2 * std::fmin(p, 1 - p));
  double t = std::sqrt(-wanted);
  for (int round = 0; round < 8; ++round)
    t += (std::log(erfcx(t)) - t * t - wanted) * erfcx(t) / (2 * std::numbers::inv_sqrtpi);
  return std::copysign(t * std::numbers::sqrt2, p - 0.5);
}

inline double digamma(double x) {
  if (x == 0) return std::copysign(INFINITY, -x);
  if (x < 0) return x == std::floor(x) ? NAN : digamma(1 - x) - kPi / std::tan(kPi * (x - std::floor(x)));
  double sum = 0;
  while (x < 12) sum -= 1 / x++;
  const double z = 1 / (x * x);
  return sum + std::log(x) - 0.5 / x -
         z * (1.0 / 12 - z * (1.0 / 120 - z * (1.0 / 252 - z * (1.0 / 240 - z / 132))));
}

/// Hurwitz's sum of (q + k)^-s, by the Euler-Maclaurin formula.
inline double zeta(double s, double q) {
  if (s == 1 || (s > 1 && q <= 0 && q == std::floor(q))) return INFINITY;
  if (!(s > 1) || (q <= 0 && s != std::floor(s)) || !(q > -1e7)) return NAN;
  double sum = 0;
  while (q < 20 + std::fmin(s, 1e3)) sum += std::pow(q++, -s);
  double term = std::pow(q, -s);
  sum += term * (q / (s - 1) + 0.5);
  term *= s / q;
  for (const double coefficient : {1.0 / 12, -1.0 / 720, 1.0 / 30240, -1.0 / 1209600, 1.0 / 47900160}) {
    sum += coefficient * term;
    term *= (s + 1) * (s + 2) / (q * q);
    s += 2;
  }
  return sum;
}

/// The regularised incomplete gamma function, or its complement: a series below the peak, a continued
/// fraction above.
inline double incomplete_gamma(double a, double x, bool upper) {
  constexpr int kMaxTerms = 100000;
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || std::isinf(a)))) return NAN;
  if (a == 0 || std::isinf(x)) return upper ? 0 : 1;
  if (x == 0 || std::isinf(a)) return upper ? 1 : 0;
  const double front = std::exp(a * std::log(x) - x - log_gamma(a));
  if (x < a + 1) {
    double term = 1 / a;
    double sum = term;
    for (int n = 1; n < kMaxTerms && term > sum * 1e-17; ++n) sum += term *= x / (a + n);
    return upper ? 1 - front * sum : front * sum;
  }
  double tail = 0;
  for (int n = static_cast<int>(std::fmin(kMaxTerms, 100 + 4 * std::sqrt(a))); n >= 1; --n)
    tail = n * (a - n) / (x + 2 * n + 1 - a + tail);
  const double complement = front / (x + 1 - a + tail);
  return upper ? complement : 1 - complement;
}

/// The large-x expansion that the modified Bessel functions share; `sign` is -1 for I and 1 for K.
inline double bessel_tail(double order, double x, double sign) {
  double term = 1;
  double sum = 1;
  for (int k = 1; k <= 10; ++k)
    sum += term *= sign * (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k * x);
  return sum / std::sqrt(x);
}

/// I(x) exp(-|x|), for order 0 or 1.
inline double scaled_bessel_i(double order, double x) {
  const double size = std::fabs(x);
  const double value = size < 100 ? std::cyl_bessel_i(order, size) * std::exp(-size)
                                  : bessel_tail(order, size, -1) / std::sqrt(2 * kPi);
  return order == 1 ? std::copysign(value, x) : value;
}

/// K(x) exp(x).
inline double scaled_bessel_k(double order, double x) {
  if (!(x > 0)) return x == 0 ? INFINITY : NAN;
  return x < 100 ? std::cyl_bessel_k(order, x) * std::exp(x) : bessel_tail(order, x, 1) * std::sqrt(kPi / 2);
}

inline double airy_ai(double x) {
  if (!std::isfinite(x)) return NAN;
  if (std::fabs(x) < 1e-9) return 0.3550280538878172 - 0.2588194037928068 * x;
  const double root = std::sqrt(std::fabs(x));
  const double z = 2.0 / 3 * std::fabs(x) * root;
  if (x > 0) return root / (kPi * std::numbers::sqrt3) * scaled_bessel_k(1.0 / 3, z) * std::exp(-z);
  return root / 2 * (std::cyl_bessel_j(1.0 / 3, z) - std::cyl_neumann(1.0 / 3, z) / std::numbers::sqrt3);
}

/// A family of polynomials from its member of degree 1 and its recurrence `next(k, p[k], p[k - 1])`.
template <class Next>
double by_recurrence(double degree, double first, Next&& next) {
  if (!(degree > -1)) return 0;
  double previous = 1;
  for (int k = 1; k < std::fmin(std::trunc(degree), 1e6) && !std::isnan(first); ++k) {
    const double following = next(k, first, previous);
    previous = first;
    first = following;
  }
  return degree < 1 ? 1 : first;
}

/// The four kinds differ only in their member of degree 1.
inline double chebyshev(double x, double degree, double first) {
  return by_recurrence(degree, first, [x](int, double p, double q) { return 2 * x * p - q; });
}

/// `scale` is 2 for the physicists' polynomials, and 1 for the probabilists'.
inline double hermite(double x, double degree, double scale) {
  return by_recurrence(degree, scale * x, [=](int k, double p, double q) { return scale * (x * p - k * q); });
}

inline double laguerre(double x, double degree) {
  return by_recurrence(degree, 1 - x,
                       [x](int k, double p, double q) { return ((2 * k + 1 - x) * p - k * q) / (k + 1); });
}

inline double legendre(double x, double degree) {
  return by_recurrence(degree, x,
                       [x](int k, double p, double q) { return ((2 * k + 1) * x * p - k * q) / (k + 1); });
}

}  // namespace dtplan::kernels
