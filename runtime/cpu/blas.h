#pragma once

#include <cstdint>

namespace dtplan::runtime::cpu {

/// c[m, n] = a[m, k] b[k, n], all row-major and none empty.
/// The first floating-point call loads the system's BLAS, so that planning never pays for its start-up.
void multiply_matrices(int m, int n, int k, const float* a, const float* b, float* c);
void multiply_matrices(int m, int n, int k, const double* a, const double* b, double* c);
void multiply_matrices(int m, int n, int k, const int64_t* a, const int64_t* b, int64_t* c);

/// The address of a BLAS or LAPACK routine, by its Fortran name; throws a MachineError if there is none.
void* lapack_routine(const char* name);

/// Loads the BLAS now; throws a MachineError if there is none. Call it before starting threads.
void load_blas();

}  // namespace dtplan::runtime::cpu
