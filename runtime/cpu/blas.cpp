#include "runtime/cpu/blas.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "kernels/scalar.h"
#include "planner/base/error.h"

namespace dtplan::runtime::cpu {
namespace {

/// The Fortran interface, which every BLAS has. The last two arguments are the strings' lengths.
template <class Real>
using Gemm = void (*)(const char*, const char*, const int*, const int*, const int*, const Real*, const Real*,
                      const int*, const Real*, const int*, const Real*, Real*, const int*, size_t, size_t);

struct Blas {
  void* library;
  Gemm<float> sgemm;
  Gemm<double> dgemm;
};

const Blas& blas() {
  static const Blas loaded = [] {
    // The ranks are the threads; a BLAS with its own would fight them for cores.
    ::setenv("OPENBLAS_NUM_THREADS", "1", 0);
    for (const char* name : {DTPLAN_BLAS_LIBRARY, "libopenblas.so.0", "libblas.so.3", "libblas.dylib"}) {
      void* library = *name == '\0' ? nullptr : ::dlopen(name, RTLD_NOW | RTLD_LOCAL);
      if (library == nullptr) continue;
      const Blas found{library, reinterpret_cast<Gemm<float>>(::dlsym(library, "sgemm_")),
                       reinterpret_cast<Gemm<double>>(::dlsym(library, "dgemm_"))};
      if (found.sgemm != nullptr && found.dgemm != nullptr) return found;
    }
    throw MachineError(
        "running a plan needs a BLAS library, and none was found; install OpenBLAS (Debian: libopenblas0)");
  }();
  return loaded;
}

template <class Real>
void call(Gemm<Real> gemm, int m, int n, int k, const Real* a, const Real* b, Real* c) {
  const Real one = 1;
  const Real zero = 0;
  gemm("N", "N", &n, &m, &k, &one, b, &n, a, &k, &zero, c, &n, 1, 1);  // Column-major, so the operands swap.
}

}  // namespace

void* lapack_routine(const char* name) {
  if (void* routine = ::dlsym(blas().library, name)) return routine;
  static void* const lapack = ::dlopen("liblapack.so.3", RTLD_NOW | RTLD_LOCAL);
  if (void* routine = lapack == nullptr ? nullptr : ::dlsym(lapack, name)) return routine;
  throw MachineError(
      "linear algebra needs LAPACK's {}, which was not found; install OpenBLAS (Debian: libopenblas0)", name);
}

void load_blas() { blas(); }

void multiply_matrices(int m, int n, int k, const float* a, const float* b, float* c) {
  call(blas().sgemm, m, n, k, a, b, c);
}
void multiply_matrices(int m, int n, int k, const double* a, const double* b, double* c) {
  call(blas().dgemm, m, n, k, a, b, c);
}

void multiply_matrices(int m, int n, int k, const int64_t* a, const int64_t* b, int64_t* c) {
  for (int64_t row = 0; row < m; ++row, c += n) {
    std::fill_n(c, n, 0);
    for (int64_t inner = 0; inner < k; ++inner) {
      for (int column = 0; column < n; ++column)
        c[column] = kernels::add(c[column], kernels::multiply(a[row * k + inner], b[inner * n + column]));
    }
  }
}

}  // namespace dtplan::runtime::cpu
