#include <algorithm>
#include <cmath>

#include "planner/ops/aten/diagonals.h"
#include "planner/ops/aten/families.h"

/// Batched linear algebra, in float64. Batch dims can be sharded, and so can the right-hand sides of a solve.
namespace dtplan::aten {
namespace {

using enum prim::Linalg::Routine;

Value wide(Value matrix) {
  require(matrix.rank() >= 2 && is_floating(matrix.dtype()), "{} is not a floating-point matrix",
          to_string(matrix.type()));
  return cast(matrix, DType::float64);
}

Value square(Value matrix) {
  require(wide(matrix).size(-1) == matrix.size(-2), "shape {} is not that of square matrices",
          to_string(matrix.shape()));
  return wide(matrix);
}

Value as_row(Value vector) { return cast(unsqueeze(vector, -2), DType::float64); }
Value flipped(Value matrix) { return transpose(matrix, -1, -2); }
int64_t short_side(Value matrix) { return std::min(matrix.size(-1), matrix.size(-2)); }

/// Broadcasts the operands' batch dims together, and gives a result of `rows` x `columns` for each matrix.
Value routine(prim::Linalg::Routine which, std::vector<Value> operands, int64_t rows, int64_t columns) {
  Shape batch;
  for (const Value& operand : operands)
    batch = broadcast_shapes(batch, {operand.shape().begin(), operand.shape().end() - 2});
  const auto with_matrix = [&](int64_t m, int64_t n) {
    Shape shape = batch;
    shape.insert(shape.end(), {m, n});
    return shape;
  };
  for (Value& operand : operands)
    operand = broadcast_to(operand, with_matrix(operand.size(-2), operand.size(-1)));
  return Value::emit(prim::Linalg{which}, operands, {with_matrix(rows, columns), DType::float64});
}

Value matrix_of(prim::Linalg::Routine which, Value a) { return routine(which, {a}, a.size(-2), a.size(-1)); }
Value vector_of(prim::Linalg::Routine which, Value a) {
  return squeeze(routine(which, {a}, 1, short_side(a)), {-2});
}

Value solve_triangular(Value a, Value b, bool upper, bool has_unit_diagonal = false) {
  require(a.size(-1) == b.size(-2), "shapes {} and {} do not make a system of equations",
          to_string(a.shape()), to_string(b.shape()));
  if (has_unit_diagonal) a = where(identity_matrix(a.size(-1), a.size(-1), DType::boolean), 1, a);
  return routine(upper ? upper_solve : lower_solve, {a, b}, b.size(-2), b.size(-1));
}

Value permutation_matrix(Value pivots, int64_t rows) {
  return routine(permutation, {as_row(pivots)}, rows, rows);
}

/// The position, from 1, of the first zero on the diagonal; 0 if there is none.
Value first_zero(Value factors) {
  const int64_t size = short_side(factors);
  return cast(
      minimum(amin(where(equal(diagonal(factors, 0, -2, -1), 0), iota(size) + 1, size + 1), {-1}), size + 1) %
          (size + 1),
      DType::int32);
}

struct Lu {
  Value factors, pivots;

  static Lu of(Value a) { return {matrix_of(lu, a), cast(vector_of(lu_pivots, a), DType::int32)}; }

  /// Solves A X = B, or with A transposed; from the right, X A = B.
  Value solve(Value b, bool from_left = true, bool is_transposed = false) const {
    if (!from_left) return flipped(solve(flipped(b), true, !is_transposed));
    const Value rows = permutation_matrix(pivots, factors.size(-2));
    if (!is_transposed)
      return solve_triangular(factors, solve_triangular(factors, matmul(flipped(rows), b), false, true),
                              true);
    return matmul(
        rows, solve_triangular(flipped(factors), solve_triangular(flipped(factors), b, false), true, true));
  }

  Value signed_diagonal() const {
    return diagonal(factors, 0, -2, -1) * where(equal(pivots, iota(pivots.size(-1)) + 1), 1, -1);
  }

  std::vector<Value> unpacked() const {
    const int64_t size = short_side(factors);
    return {permutation_matrix(pivots, factors.size(-2)),
            triangle(slice(factors, -1, 0, size), false, -1) +
                identity_matrix(factors.size(-2), size, DType::float64),
            triangle(slice(factors, -2, 0, size), true, 0)};
  }
};

Value cholesky_factor(const Call& c) {
  return c.flag("upper") ? flipped(matrix_of(cholesky, flipped(square(c["self"]))))
                         : matrix_of(cholesky, square(c["self"]));
}

Value cholesky_solve(Value factor, Value b, bool upper) {
  const Value lower = upper ? flipped(factor) : factor;
  return solve_triangular(flipped(lower), solve_triangular(lower, b, false), true);
}

Value orthogonal(Value reflectors, Value scales, int64_t columns) {
  return routine(reflections, {reflectors, as_row(scales)}, reflectors.size(-2), columns);
}

Results svd(Value a, bool is_full) {
  const int64_t size = short_side(a);
  return {routine(left_singular_vectors, {a}, a.size(-2), is_full ? a.size(-2) : size),
          vector_of(singular_values, a),
          routine(right_singular_vectors, {a}, is_full ? a.size(-1) : size, a.size(-1))};
}

Results solve(const Call& c) {
  const Lu factored = Lu::of(square(c["A"]));
  const Value b = cast(c["B"], DType::float64);
  const bool is_vector =
      b.rank() == 1 || b.shape() == Shape(c["A"].shape().begin(), c["A"].shape().end() - 1);
  const Value x =
      is_vector ? squeeze(factored.solve(unsqueeze(b, -1)), {-1}) : factored.solve(wide(b), c.flag("left"));
  return {x, factored.factors, factored.pivots, first_zero(factored.factors)};
}

Value pseudo_inverse(const Call& c) {
  Value a = wide(c["self"]);
  if (c.flag("hermitian")) a = triangle(a, false, 0) + flipped(triangle(a, false, -1));
  const std::vector<Value> parts = svd(a, false).values;
  const Value absolute = c.has("atol") ? unsqueeze(c["atol"], -1) : Value(0.0);
  const double usual = (c["self"].dtype() == DType::float64 ? 0x1p-52 : 0x1p-23) *
                       static_cast<double>(std::max(a.size(-1), a.size(-2)));
  const Value relative = c.has("rtol") ? unsqueeze(c["rtol"], -1) : where(absolute > 0, 0.0, usual);
  const Value inverted =
      where(parts[1] > maximum(absolute, relative * slice(parts[1], -1, 0, 1)), 1 / parts[1], 0);
  return flipped(matmul(parts[0] * unsqueeze(inverted, -2), parts[2]));
}

/// Scaling and squaring, on exp(A) - I so that a small A loses no digits. It holds for norms up to about
/// 10^4.
Value exponential(Value a) {
  // exp(A) = exp(A / 2^16)^(2^16). That brings a norm of 10^4 under 0.16, where ten Taylor terms suffice.
  constexpr int kSquarings = 16;
  constexpr int kTerms = 10;
  const Value small = a * std::ldexp(1.0, -kSquarings);
  Value excess = small / kTerms;
  for (int term = kTerms - 1; term >= 1; --term) excess = (small + matmul(small, excess)) / term;
  for (int round = 0; round < kSquarings; ++round) excess = excess * 2 + matmul(excess, excess);
  return excess + identity_matrix(a.size(-1), a.size(-1), DType::float64);
}

Value cross(const Call& c) {
  const int64_t dim = c.integer("dim");
  require(c["self"].size(dim) == 3 && c["other"].size(dim) == 3, "a cross product needs size 3 along dim {}",
          dim);
  const auto turned = [&](const char* name, int by) {
    return concat({slice(c[name], dim, by, 3), slice(c[name], dim, 0, by)}, dim);
  };
  return turned("self", 1) * turned("other", 2) - turned("self", 2) * turned("other", 1);
}

/// Defines an operator whose float64 results are rounded to its first operand's dtype.
void define(Registry& r, std::string_view signature, BodyWriter body) {
  r.define(signature, [body = std::move(body)](const Call& c) {
    Results results = body(c);
    for (Value& value : results.values)
      value = is_floating(value.dtype()) ? cast(value, c.input(0).dtype()) : value;
    return results;
  });
}

void define_by_lu(Registry& r) {
  const auto factored = [](const Call& c) {
    require(!c.has("pivot") || c.flag("pivot"), "LU without pivoting is not supported");
    return Lu::of(wide(c["A"]));
  };
  const auto determinant = [](const Call& c) -> Results {
    const Lu f = Lu::of(square(c["A"]));
    return {reduce(f.signed_diagonal(), {Reduction::product}, {-1}), f.factors, f.pivots};
  };
  const auto inverse = [](const Call& c) -> Results {
    const Lu f = Lu::of(square(c["A"]));
    return {f.solve(identity_matrix(f.factors.size(-1), f.factors.size(-1), DType::float64)),
            first_zero(f.factors)};
  };
  define(r, "linalg_lu_factor_ex(Tensor A, bool pivot=True, bool check_errors=False)",
         [=](const Call& c) -> Results {
           const Lu f = factored(c);
           return {f.factors, f.pivots, first_zero(f.factors)};
         });
  define(r, "linalg_lu(Tensor A, bool pivot=True)", [=](const Call& c) { return factored(c).unpacked(); });
  define(r, "lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True)",
         [](const Call& c) {
           std::vector<Value> parts = Lu{wide(c["LU_data"]), c["LU_pivots"]}.unpacked();
           for (int part = 0; part < 3; ++part)
             parts[part] =
                 c.flag(part == 0 ? "unpack_pivots" : "unpack_data") ? parts[part] : absent(DType::float64);
           return parts;
         });
  define(r, "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, bool left=True, bool adjoint=False)",
         [](const Call& c) {
           return Lu{square(c["LU"]), c["pivots"]}.solve(wide(c["B"]), c.flag("left"), c.flag("adjoint"));
         });
  define(r, "_linalg_solve_ex(Tensor A, Tensor B, bool left=True, bool check_errors=False)", solve);
  define(r, "linalg_solve(Tensor A, Tensor B, bool left=True)",
         [](const Call& c) { return solve(c).values[0]; });
  define(r, "linalg_inv_ex(Tensor A, bool check_errors=False)", inverse);
  define(r, "linalg_inv(Tensor A)", [=](const Call& c) { return inverse(c).values[0]; });
  define(r, "_linalg_det(Tensor A)", determinant);
  define(r, "linalg_det(Tensor A)", [=](const Call& c) { return determinant(c).values[0]; });
  define(r, "_linalg_slogdet(Tensor A)", [](const Call& c) -> Results {
    const Lu f = Lu::of(square(c["A"]));
    return {reduce(sign(f.signed_diagonal()), {Reduction::product}, {-1}),
            sum(log(abs(f.signed_diagonal())), {-1}), f.factors, f.pivots};
  });
}

void define_triangular(Registry& r) {
  define(r, "cholesky(Tensor self, bool upper=False)", cholesky_factor);
  define(r, "linalg_cholesky(Tensor self, bool upper=False)", cholesky_factor);
  define(r, "linalg_cholesky_ex(Tensor self, bool upper=False, bool check_errors=False)",
         [](const Call& c) -> Results {
           const Value a = square(c["self"]);
           return {cholesky_factor(c),
                   cast(squeeze(routine(cholesky_info, {c.flag("upper") ? flipped(a) : a}, 1, 1), {-2, -1}),
                        DType::int32)};
         });
  define(r, "cholesky_solve(Tensor self, Tensor input2, bool upper=False)",
         [](const Call& c) { return cholesky_solve(square(c["input2"]), wide(c["self"]), c.flag("upper")); });
  define(r, "cholesky_inverse(Tensor self, bool upper=False)", [](const Call& c) {
    return cholesky_solve(square(c["self"]),
                          identity_matrix(c["self"].size(-1), c["self"].size(-1), DType::float64),
                          c.flag("upper"));
  });
  define(
      r,
      "linalg_solve_triangular(Tensor self, Tensor B, bool upper, bool left=True, bool unitriangular=False)",
      [](const Call& c) {
        if (c.flag("left"))
          return solve_triangular(square(c["self"]), wide(c["B"]), c.flag("upper"), c.flag("unitriangular"));
        return flipped(solve_triangular(flipped(square(c["self"])), flipped(wide(c["B"])), !c.flag("upper"),
                                        c.flag("unitriangular")));
      });
  define(r,
         "triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool "
         "unitriangular=False)",
         [](const Call& c) -> Results {
           const Value a = square(c["A"]);
           const Value x = solve_triangular(c.flag("transpose") ? flipped(a) : a, wide(c["self"]),
                                            c.flag("upper") != c.flag("transpose"), c.flag("unitriangular"));
           Shape shape = x.shape();
           shape.back() = a.size(-1);
           return {x, copy(broadcast_to(a, shape))};
         });
  define(r, "linalg_ldl_factor_ex(Tensor self, bool hermitian=False, bool check_errors=False)",
         [](const Call& c) -> Results {
           const Value factors = matrix_of(ldl, square(c["self"]));
           const Value pivots = cast(vector_of(ldl_pivots, square(c["self"])), DType::int32);
           return {factors, pivots,
                   first_zero(where(as_row(pivots) < 0, 1, factors))};  // A 2 x 2 block may hold zeros.
         });
  define(r, "linalg_ldl_solve(Tensor LD, Tensor pivots, Tensor B, bool hermitian=False)", [](const Call& c) {
    const Value b = wide(c["B"]);
    require(b.size(-2) == c["LD"].size(-1) && c["pivots"].size(-1) == b.size(-2),
            "the factors, the pivots and B must have as many rows");
    return routine(ldl_solve, {square(c["LD"]), as_row(c["pivots"]), b}, b.size(-2), b.size(-1));
  });
}

void define_orthogonal(Registry& r) {
  define(r, "geqrf(Tensor self)", [](const Call& c) -> Results {
    return {matrix_of(qr, wide(c["self"])), vector_of(qr_scales, wide(c["self"]))};
  });
  define(r, "linalg_qr(Tensor A, str mode='reduced')", [](const Call& c) -> Results {
    const Value packed = matrix_of(qr, wide(c["A"]));
    const int64_t size = c.text("mode") == "complete" ? packed.size(-2) : short_side(packed);
    return {c.text("mode") == "r" ? absent(DType::float64)
                                  : orthogonal(packed, vector_of(qr_scales, wide(c["A"])), size),
            triangle(slice(packed, -2, 0, size), true, 0)};
  });
  define(r, "linalg_householder_product(Tensor input, Tensor tau)",
         [](const Call& c) { return orthogonal(wide(c["input"]), c["tau"], c["input"].size(-1)); });
  define(r, "ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False)",
         [](const Call& c) {
           Value q = orthogonal(wide(c["self"]), c["input2"], c["self"].size(-2));
           if (c.flag("transpose")) q = flipped(q);
           return c.flag("left") ? matmul(q, wide(c["input3"])) : matmul(wide(c["input3"]), q);
         });
  for (const char* name : {"_linalg_eigh", "linalg_eigh"}) {
    define(r,
           fmt::format("{}(Tensor {}, str UPLO='L', bool compute_v=True)", name, *name == '_' ? "A" : "self"),
           [](const Call& c) -> Results {
             const Value a = c.text("UPLO") == "U" ? flipped(square(c.input(0))) : square(c.input(0));
             return {vector_of(eigenvalues, a),
                     c.flag("compute_v") ? matrix_of(eigenvectors, a) : absent(DType::float64)};
           });
  }
  define(r, "_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, str? driver)",
         [](const Call& c) {
           Results parts = svd(wide(c["A"]), c.flag("full_matrices"));
           if (!c.flag("compute_uv")) parts.values[0] = parts.values[2] = absent(DType::float64);
           return parts;
         });
  define(r, "linalg_svd(Tensor A, bool full_matrices=True, str? driver)",
         [](const Call& c) { return svd(wide(c["A"]), c.flag("full_matrices")); });
  define(r,
         "linalg_pinv.atol_rtol_tensor|atol_rtol_float(Tensor self, Tensor? atol, Tensor? rtol, bool "
         "hermitian=False)",
         pseudo_inverse);
}

}  // namespace

void define_linalg(Registry& registry) {
  define_by_lu(registry);
  define_triangular(registry);
  define_orthogonal(registry);
  define(registry, "linalg_matrix_exp(Tensor self)",
         [](const Call& c) { return exponential(square(c["self"])); });
  registry.define("linalg_cross(Tensor self, Tensor other, int dim=-1)", cross);
}

}  // namespace dtplan::aten
