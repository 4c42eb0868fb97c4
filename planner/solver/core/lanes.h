#pragma once

#include <limits>

#include "planner/solver/core/table.h"

/// Vector code that is written once and inlined into a function for each instruction set.
namespace dtplan::solver::lanes {

using Double2 = double __attribute__((vector_size(16), aligned(8), may_alias));
using Double4 = double __attribute__((vector_size(32), aligned(8), may_alias));
using Double8 = double __attribute__((vector_size(64), aligned(8), may_alias));

/// Template arguments lose their attributes, so a vector type is named by its width.
template <int Width>
struct Vectors;
template <>
struct Vectors<2> {
  using Type = Double2;
};
template <>
struct Vectors<4> {
  using Type = Double4;
};
template <>
struct Vectors<8> {
  using Type = Double8;
};

/// Takes `Count` vectors of columns through all the rows, with the running minima in registers.
template <int Width, int Count, int Sign>
[[gnu::always_inline]] inline void min_plus_columns(const double* weights, const double* cells, int rows,
                                                    int stride, double* out) {
  using Vector = typename Vectors<Width>::Type;
  Vector least[Count];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector attribute.
#pragma GCC unroll 8
  for (int v = 0; v < Count; ++v) least[v] = Vector{} + std::numeric_limits<double>::infinity();
  for (int i = 0; i < rows; ++i, cells += stride) {
#pragma GCC unroll 8
    for (int v = 0; v < Count; ++v) {
      const Vector row = reinterpret_cast<const Vector*>(cells)[v];
      const Vector sums = Sign > 0 ? row + weights[i] : row - weights[i];
      least[v] = least[v] < sums ? least[v] : sums;
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Count; ++v) reinterpret_cast<Vector*>(out)[v] = least[v];
}

/// out[j] = min over i of (cells[i * stride + j] + Sign * weights[i]), for a whole padded row.
template <int Width, int Sign>
[[gnu::always_inline]] inline void min_plus(const double* weights, const double* cells, int rows, int stride,
                                            double* out) {
  constexpr int kGroup = Table::kLanes;
  constexpr int kPerGroup = kGroup / Width;
  int first = 0;
  if constexpr (kPerGroup <= 2) {
    for (; first + 4 * kGroup <= stride; first += 4 * kGroup)
      min_plus_columns<Width, 4 * kPerGroup, Sign>(weights, cells + first, rows, stride, out + first);
    if (first + 3 * kGroup == stride)
      return min_plus_columns<Width, 3 * kPerGroup, Sign>(weights, cells + first, rows, stride, out + first);
  }
  for (; first + 2 * kGroup <= stride; first += 2 * kGroup)
    min_plus_columns<Width, 2 * kPerGroup, Sign>(weights, cells + first, rows, stride, out + first);
  if (first < stride)
    min_plus_columns<Width, kPerGroup, Sign>(weights, cells + first, rows, stride, out + first);
}

/// target += scale * source, for a whole padded row.
template <int Width>
[[gnu::always_inline]] inline void add_scaled(double* target, const double* source, double scale,
                                              int stride) {
  using Vector = typename Vectors<Width>::Type;
  for (int j = 0; j < stride; j += Width)
    *reinterpret_cast<Vector*>(target + j) += scale * *reinterpret_cast<const Vector*>(source + j);
}

/// The doubles in this processor's widest vector that there is code for.
inline int widest() {
#if defined(__x86_64__)
  static const int width = __builtin_cpu_supports("avx512f") ? 8 : __builtin_cpu_supports("avx2") ? 4 : 2;
  return width;
#else
  return 2;
#endif
}

}  // namespace dtplan::solver::lanes
