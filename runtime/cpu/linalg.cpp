#include <algorithm>
#include <cmath>

#include "runtime/cpu/blas.h"
#include "runtime/cpu/primitives.h"
#include "runtime/host/elements.h"

namespace dtplan::runtime::cpu {
namespace {

using enum prim::Linalg::Routine;

/// Column-major, as LAPACK wants it.
struct Matrix {
  Matrix(int row_count, int column_count)
      : rows(row_count), columns(column_count), cells(static_cast<size_t>(rows) * columns) {}
  double& operator()(int row, int column) { return cells[static_cast<size_t>(column) * rows + row]; }
  double* data() { return cells.data(); }

  int rows, columns;
  std::vector<double> cells;
};

/// Calls a Fortran routine, which takes everything by address, and then the length of each of up to 4
/// strings.
template <class... Arguments>
void fortran(const char* name, Arguments... arguments) {
  const auto routine =
      reinterpret_cast<void (*)(Arguments..., size_t, size_t, size_t, size_t)>(lapack_routine(name));
  routine(arguments..., 1, 1, 1, 1);
}

Matrix row_of(const auto& values) {
  Matrix row(1, count(values));
  std::ranges::copy(values, row.cells.begin());
  return row;
}

Matrix lower_triangle(Matrix a) {
  for (int column = 1; column < a.columns; ++column) std::fill_n(&a(0, column), column, 0);
  return a;
}

/// Pivots as integers, which must name rows of the matrix.
std::vector<int> pivots_in(const Matrix& row, int rows) {
  std::vector<int> pivots;
  for (const double pivot : row.cells) {
    if (!(std::abs(pivot) >= 1 && std::abs(pivot) <= rows) || row.columns > rows)
      throw InputError("pivot {} does not suit a matrix of {} rows", pivot, rows);
    pivots.push_back(static_cast<int>(pivot));
  }
  return pivots;
}

Matrix factorize(prim::Linalg::Routine routine, Matrix a, Matrix result) {
  int m = a.rows;
  int n = a.columns;
  int info = 0;
  // Room for LAPACK's blocked algorithms, with blocks of 64 columns.
  int work_size = 64 * (m + n);
  std::vector<double> work(work_size);
  std::vector<double> values(std::min(m, n));
  std::vector<int> pivots(values.size());
  switch (routine) {
    case lu:
    case lu_pivots:
      fortran("dgetrf_", &m, &n, a.data(), &m, pivots.data(), &info);
      return routine == lu ? a : row_of(pivots);
    case cholesky:
    case cholesky_info:
      fortran("dpotrf_", "L", &n, a.data(), &n, &info);
      return routine == cholesky ? lower_triangle(a) : row_of(std::vector{info});
    case ldl:
    case ldl_pivots:
      fortran("dsytrf_", "L", &n, a.data(), &n, pivots.data(), work.data(), &work_size, &info);
      return routine == ldl ? lower_triangle(a) : row_of(pivots);
    case qr:
    case qr_scales:
      fortran("dgeqrf_", &m, &n, a.data(), &m, values.data(), work.data(), &work_size, &info);
      return routine == qr ? a : row_of(values);
    default:
      break;
  }
  // The iterative routines may never converge on a NaN.
  if (!std::ranges::all_of(a.cells, [](double cell) { return std::isfinite(cell); })) {
    std::ranges::fill(result.cells, NAN);
    return result;
  }
  if (routine == eigenvalues || routine == eigenvectors) {
    fortran("dsyev_", "V", "L", &n, a.data(), &n, values.data(), work.data(), &work_size, &info);
    return routine == eigenvectors ? a : row_of(values);
  }
  // Both factors come from the same call, so that their signs agree.
  const bool is_full =
      routine == left_singular_vectors ? result.columns > count(values) : result.rows > count(values);
  Matrix left(m, is_full ? m : count(values));
  Matrix right(is_full ? n : count(values), n);
  const char* job = is_full ? "A" : "S";
  fortran("dgesvd_", job, job, &m, &n, a.data(), &m, values.data(), left.data(), &m, right.data(),
          &right.rows, work.data(), &work_size, &info);
  if (routine == singular_values) return row_of(values);
  return routine == left_singular_vectors ? left : right;
}

Matrix compute(prim::Linalg::Routine routine, std::vector<Matrix> operands, Matrix result) {
  Matrix& a = operands[0];
  Matrix& b = operands.back();
  int info = 0;
  if (routine == lower_solve || routine == upper_solve) {
    const double one = 1;
    fortran("dtrsm_", "L", routine == lower_solve ? "L" : "U", "N", "N", &b.rows, &b.columns, &one, a.data(),
            &a.rows, b.data(), &b.rows);
    return b;
  }
  if (routine == ldl_solve) {
    std::vector<int> pivots = pivots_in(operands[1], a.rows);
    for (int row = 0; row < a.rows; row += pivots[row] < 0 ? 2 : 1) {
      if (pivots[row] < 0 && (row + 1 == a.rows || pivots[row + 1] > 0))
        throw InputError("negative pivots must come in pairs");
    }
    fortran("dsytrs_", "L", &a.rows, &b.columns, a.data(), &a.rows, pivots.data(), b.data(), &b.rows, &info);
    return b;
  }
  if (routine != permutation && routine != reflections) {
    if (a.cells.empty() && routine != left_singular_vectors && routine != right_singular_vectors)
      return result;
    if (!a.cells.empty()) return factorize(routine, std::move(a), std::move(result));
  }

  for (int index = 0; index < std::min(result.rows, result.columns); ++index) result(index, index) = 1;
  if (routine == permutation) {
    const std::vector<int> pivots = pivots_in(a, result.rows);
    for (int row = 0; row < count(pivots); ++row) {
      if (const int other = std::abs(pivots[row]) - 1; other != row)
        std::swap_ranges(&result(0, row), &result(0, row) + result.rows, &result(0, other));
    }
  } else if (routine == reflections && b.columns > 0) {
    if (b.columns > std::min(a.rows, a.columns))
      throw InputError("{} scales are too many for {} reflectors", b.columns, std::min(a.rows, a.columns));
    std::vector<double> work(result.columns);
    fortran("dorm2r_", "L", "N", &result.rows, &result.columns, &b.columns, a.data(), &a.rows, b.data(),
            result.data(), &result.rows, work.data(), &info);
  }
  return result;
}

}  // namespace

Array run(const prim::Linalg& linalg, const Launch& launch) {
  Array result = Array::allocate(result_type(launch));
  const auto empty_like = [](const Array& array) {
    return Matrix(static_cast<int>(array.shape().end()[-2]), static_cast<int>(array.shape().back()));
  };
  const size_t cells = empty_like(result).cells.size();
  for (int64_t batch = 0; batch * static_cast<int64_t>(cells) < result.elements(); ++batch) {
    std::vector<Matrix> operands;
    for (const Array& operand : launch.operands) {
      Matrix& matrix = operands.emplace_back(empty_like(operand));
      std::vector<double> by_rows(matrix.cells.size());
      load<double>(operand, batch * static_cast<int64_t>(by_rows.size()), by_rows);
      for (size_t at = 0; at < by_rows.size(); ++at)
        matrix(static_cast<int>(at / matrix.columns), static_cast<int>(at % matrix.columns)) = by_rows[at];
    }
    Matrix made = compute(linalg.routine, std::move(operands), empty_like(result));
    std::vector<double> by_rows(cells);
    for (size_t at = 0; at < cells; ++at)
      by_rows[at] = made(static_cast<int>(at / made.columns), static_cast<int>(at % made.columns));
    store<double>(result, batch * static_cast<int64_t>(cells), by_rows);
  }
  return result;
}

}  // namespace dtplan::runtime::cpu
