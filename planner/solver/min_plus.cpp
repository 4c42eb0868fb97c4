#include "planner/solver/min_plus.h"

#include <cstring>
#include <limits>

namespace dtplan::solver {
namespace {

using Double2 = double __attribute__((vector_size(16)));
using Double4 = double __attribute__((vector_size(32)));
using Double8 = double __attribute__((vector_size(64)));

/// Takes `Count` vectors of columns through all the rows, with the running minima in registers.
template <class Vector, int Count>
[[gnu::always_inline]] inline void sweep_columns(const double* weights, const Table& table, int first,
                                                 double* out) {
  constexpr size_t kWidth = sizeof(Vector) / sizeof(double);
  Vector least[Count];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector attribute.
  for (Vector& lanes : least) lanes = Vector{} + std::numeric_limits<double>::infinity();
  const double* cells = table.row(0) + first;
  for (int i = 0; i < table.rows(); ++i, cells += table.stride()) {
#pragma GCC unroll 8
    for (int v = 0; v < Count; ++v) {
      Vector sums;
      std::memcpy(&sums, cells + v * kWidth, sizeof sums);
      sums += weights[i];
      least[v] = least[v] < sums ? least[v] : sums;
    }
  }
  std::memcpy(out + first, least, sizeof least);
}

template <class Vector>
[[gnu::always_inline]] inline void sweep(const double* weights, const Table& table, double* out) {
  constexpr int kPerGroup = Table::kLanes * sizeof(double) / sizeof(Vector);
  int first = 0;
  if constexpr (kPerGroup <= 2) {
    for (; first + 4 * Table::kLanes <= table.stride(); first += 4 * Table::kLanes) {
      sweep_columns<Vector, 4 * kPerGroup>(weights, table, first, out);
    }
  }
  for (; first + 2 * Table::kLanes <= table.stride(); first += 2 * Table::kLanes) {
    sweep_columns<Vector, 2 * kPerGroup>(weights, table, first, out);
  }
  if (first < table.stride()) sweep_columns<Vector, kPerGroup>(weights, table, first, out);
}

void portable(const double* weights, const Table& table, double* out) { sweep<Double2>(weights, table, out); }

#if defined(__x86_64__)
[[gnu::target("avx2")]] void avx2(const double* weights, const Table& table, double* out) {
  sweep<Double4>(weights, table, out);
}

[[gnu::target("avx512f")]] void avx512(const double* weights, const Table& table, double* out) {
  sweep<Double8>(weights, table, out);
}
#endif

}  // namespace

const std::vector<MinPlusKernel>& min_plus_kernels() {
  static const std::vector<MinPlusKernel> kernels = [] {
    std::vector<MinPlusKernel> usable;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) usable.push_back({"avx512", avx512});
    if (__builtin_cpu_supports("avx2")) usable.push_back({"avx2", avx2});
#endif
    usable.push_back({"portable", portable});
    return usable;
  }();
  return kernels;
}

void min_plus(const double* weights, const Table& table, double* out) {
  static const MinPlus fastest = min_plus_kernels().front().run;
  fastest(weights, table, out);
}

}  // namespace dtplan::solver
