#include "planner/solver/core/min_plus.h"

#include "planner/solver/core/lanes.h"

namespace dtplan::solver {
namespace {

void portable(const double* weights, const Table& table, double* out) {
  lanes::min_plus<2, 1>(weights, table.row(0), table.rows(), table.stride(), out);
}

#if defined(__x86_64__)
[[gnu::target("avx2")]] void avx2(const double* weights, const Table& table, double* out) {
  lanes::min_plus<4, 1>(weights, table.row(0), table.rows(), table.stride(), out);
}

[[gnu::target("avx512f")]] void avx512(const double* weights, const Table& table, double* out) {
  lanes::min_plus<8, 1>(weights, table.row(0), table.rows(), table.stride(), out);
}
#endif

}  // namespace

const std::vector<MinPlusKernel>& min_plus_kernels() {
  static const std::vector<MinPlusKernel> kernels = [] {
    std::vector<MinPlusKernel> usable;
#if defined(__x86_64__)
    if (lanes::widest() >= 8) usable.push_back({"avx512", avx512});
    if (lanes::widest() >= 4) usable.push_back({"avx2", avx2});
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
