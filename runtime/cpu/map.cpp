#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <stdexcept>

#include "kernels/narrow_floats.h"
#include "kernels/scalar.h"
#include "kernels/special.h"
#include "runtime/cpu/primitives.h"
#include "runtime/host/copying.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::cpu {
namespace {

using prim::Function;
namespace k = kernels;

/// Elements are converted a block at a time, so that the wide copies stay in cache.
constexpr int64_t kBlock = 1024;

/// A block of each operand. The result overwrites the first.
template <class Number>
struct Blocks {
  std::array<std::array<Number, kBlock>, 3> operands;
  int64_t length;

  template <class Formula>
  void each(Formula&& formula) {
    auto& [x, y, z] = operands;
    for (int64_t i = 0; i < length; ++i) {
      if constexpr (std::is_invocable_v<Formula, Number>) {
        x[i] = formula(x[i]);
      } else if constexpr (std::is_invocable_v<Formula, Number, Number>) {
        x[i] = formula(x[i], y[i]);
      } else {
        x[i] = formula(x[i], y[i], z[i]);
      }
    }
  }
};

double next_after(double from, double toward, DType dtype) {
  if (dtype == DType::float64 || from == toward || std::isnan(from) || std::isnan(toward))
    return std::nextafter(from, toward);
  if (dtype == DType::float32) return std::nextafter(static_cast<float>(from), static_cast<float>(toward));
  const bool is_brain = dtype == DType::bfloat16;
  const auto narrow = static_cast<float>(from == 0 ? std::copysign(0.0, toward) : from);
  const int outwards = from == 0 || (toward > from) == (from > 0) ? 1 : -1;
  const auto bits =
      static_cast<uint16_t>((is_brain ? k::to_bfloat16(narrow) : k::to_float16(narrow)) + outwards);
  return is_brain ? k::from_bfloat16(bits) : k::from_float16(bits);
}

void apply_special(Function function, DType dtype, Blocks<double>& b) {
  static const std::map<Function, double (*)(double)> kUnary = {
      {Function::floor, [](double x) { return std::floor(x); }},
      {Function::ceil, [](double x) { return std::ceil(x); }},
      {Function::round, [](double x) { return std::nearbyint(x); }},
      {Function::trunc, [](double x) { return std::trunc(x); }},
      {Function::exp, [](double x) { return std::exp(x); }},
      {Function::expm1, [](double x) { return std::expm1(x); }},
      {Function::log, [](double x) { return std::log(x); }},
      {Function::log1p, [](double x) { return std::log1p(x); }},
      {Function::sqrt, [](double x) { return std::sqrt(x); }},
      {Function::sin, [](double x) { return std::sin(x); }},
      {Function::cos, [](double x) { return std::cos(x); }},
      {Function::tan, [](double x) { return std::tan(x); }},
      {Function::asin, [](double x) { return std::asin(x); }},
      {Function::acos, [](double x) { return std::acos(x); }},
      {Function::atan, [](double x) { return std::atan(x); }},
      {Function::sinh, [](double x) { return std::sinh(x); }},
      {Function::cosh, [](double x) { return std::cosh(x); }},
      {Function::tanh, [](double x) { return std::tanh(x); }},
      {Function::asinh, [](double x) { return std::asinh(x); }},
      {Function::acosh, [](double x) { return std::acosh(x); }},
      {Function::atanh, [](double x) { return std::atanh(x); }},
      {Function::erf, [](double x) { return std::erf(x); }},
      {Function::erfc, [](double x) { return std::erfc(x); }},
      {Function::lgamma, k::log_gamma},
      {Function::erfcx, k::erfcx},
      {Function::ndtri, k::ndtri},
      {Function::digamma, k::digamma},
      {Function::airy_ai, k::airy_ai},
      {Function::bessel_j0, [](double x) { return ::j0(x); }},
      {Function::bessel_j1, [](double x) { return ::j1(x); }},
      {Function::bessel_y0, [](double x) { return ::y0(x); }},
      {Function::bessel_y1, [](double x) { return ::y1(x); }},
      {Function::bessel_i0e, [](double x) { return k::scaled_bessel_i(0, x); }},
      {Function::bessel_i1e, [](double x) { return k::scaled_bessel_i(1, x); }},
      {Function::bessel_k0e, [](double x) { return k::scaled_bessel_k(0, x); }},
      {Function::bessel_k1e, [](double x) { return k::scaled_bessel_k(1, x); }},
  };
  static const std::map<Function, double (*)(double, double)> kBinary = {
      {Function::zeta, k::zeta},
      {Function::laguerre, k::laguerre},
      {Function::legendre, k::legendre},
      {Function::igamma, [](double x, double y) { return k::incomplete_gamma(x, y, false); }},
      {Function::igammac, [](double x, double y) { return k::incomplete_gamma(x, y, true); }},
      {Function::chebyshev_t, [](double x, double y) { return k::chebyshev(x, y, x); }},
      {Function::chebyshev_u, [](double x, double y) { return k::chebyshev(x, y, 2 * x); }},
      {Function::chebyshev_v, [](double x, double y) { return k::chebyshev(x, y, 2 * x - 1); }},
      {Function::chebyshev_w, [](double x, double y) { return k::chebyshev(x, y, 2 * x + 1); }},
      {Function::hermite_h, [](double x, double y) { return k::hermite(x, y, 2); }},
      {Function::hermite_he, [](double x, double y) { return k::hermite(x, y, 1); }},
      {Function::atan2, [](double x, double y) { return std::atan2(x, y); }},
      {Function::copysign, [](double x, double y) { return std::copysign(x, y); }},
  };
  if (kUnary.contains(function)) return b.each(kUnary.at(function));
  if (kBinary.contains(function)) return b.each(kBinary.at(function));
  if (function != Function::nextafter) throw std::logic_error("a bitwise function was given floats");
  b.each([dtype](double x, double y) { return next_after(x, y, dtype); });
}

void apply_special(Function function, DType dtype, Blocks<int64_t>& b) {
  switch (function) {
    case Function::floor:
    case Function::ceil:
    case Function::round:
    case Function::trunc:
      return;
    case Function::bitwise_not:
      return b.each([mask = dtype == DType::boolean ? 1 : -1](int64_t x) { return x ^ mask; });
    case Function::bitwise_and:
      return b.each([](int64_t x, int64_t y) { return x & y; });
    case Function::bitwise_or:
      return b.each([](int64_t x, int64_t y) { return x | y; });
    case Function::bitwise_xor:
      return b.each([](int64_t x, int64_t y) { return x ^ y; });
    case Function::gcd:
      return b.each([](int64_t x, int64_t y) {
        return std::gcd<uint64_t, uint64_t>(k::magnitude(x), k::magnitude(y));
      });
    case Function::shift_left:
      return b.each(k::shift_left);
    case Function::shift_right:
      return b.each(k::shift_right);
    default:
      throw std::logic_error("a floating-point function was given integers");
  }
}

template <class N>
void apply(Function function, DType dtype, Blocks<N>& b) {
  switch (function) {
    case Function::neg:
      return b.each([](N x) { return k::negate(x); });
    case Function::abs:
      return b.each([](N x) { return k::magnitude(x); });
    case Function::add:
      return b.each([](N x, N y) { return k::add(x, y); });
    case Function::sub:
      return b.each([](N x, N y) { return k::subtract(x, y); });
    case Function::mul:
      return b.each([](N x, N y) { return k::multiply(x, y); });
    case Function::div:
      return b.each([](N x, N y) { return k::divide(x, y); });
    case Function::fmod:
      return b.each([](N x, N y) { return k::truncated_remainder(x, y); });
    case Function::pow:
      return b.each([](N x, N y) { return k::power(x, y); });
    case Function::maximum:
      return b.each([](N x, N y) { return k::maximum(x, y); });
    case Function::minimum:
      return b.each([](N x, N y) { return k::minimum(x, y); });
    case Function::eq:
      return b.each([](N x, N y) { return x == y; });
    case Function::lt:
      return b.each([](N x, N y) { return x < y; });
    case Function::le:
      return b.each([](N x, N y) { return x <= y; });
    case Function::where:
      return b.each([](N condition, N x, N y) { return condition != 0 ? x : y; });
    default:
      return apply_special(function, dtype, b);
  }
}

/// `function` may be nothing, for a plain conversion.
Array map_blocks(std::optional<Function> function, const Launch& launch) {
  Array result = Array::allocate(result_type(launch));
  std::vector<Array> operands = launch.operands;
  for (Array& operand : operands) {
    if (operand.elements() != 1) operand = broadcast(operand, result.shape());
  }
  const DType dtype = operands.back().type.dtype;
  with_number_type(dtype, [&]<class Number>(Number) {
    Blocks<Number> blocks;
    for (int64_t first = 0, elements = result.elements(); first < elements; first += kBlock) {
      blocks.length = std::min(kBlock, elements - first);
      for (size_t index = 0; index < operands.size(); ++index) {
        const std::span block = std::span(blocks.operands[index]).first(blocks.length);
        const bool is_scalar = operands[index].elements() == 1;
        load<Number>(operands[index], is_scalar ? 0 : first, is_scalar ? block.first(1) : block);
        if (is_scalar) std::ranges::fill(block, Number{block[0]});
      }
      if (function) apply(*function, dtype, blocks);
      store<Number>(result, first, std::span(blocks.operands[0]).first(blocks.length));
    }
  });
  return result;
}

}  // namespace

Array run(const prim::Map& map, const Launch& launch) { return map_blocks(map.function, launch); }
Array run(const prim::Cast& /*cast*/, const Launch& launch) { return map_blocks(std::nullopt, launch); }

}  // namespace dtplan::runtime::cpu
