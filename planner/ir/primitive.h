#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "planner/ir/reduction.h"
#include "planner/ir/tensor_type.h"

namespace dtplan {
struct Body;
}  // namespace dtplan

/// The operations that every operator is written in. Each has one sharding rule, and one kernel in each
/// backend. A primitive's result type is held by its Equation, not here.
namespace dtplan::prim {

/// The tensor in one of the operator's input slots.
struct Input {
  int slot;
};

/// A scalar. Floating-point types use `real` and the others `integer`.
struct Constant {
  double real;
  int64_t integer;
};

/// The int64 vector 0, 1, 2, ...
struct Iota {};

/// Float64 values in (0, 1) that depend only on the seed, a stream and the element's global index.
/// The stream is an int64 scalar operand if there is one, and otherwise random_stream() of the node and
/// `draw`.
struct Random {
  int draw;
};

constexpr int64_t random_stream(int64_t node, int draw) { return node << 16 | draw; }

// clang-format off
enum class Function : uint8_t {
  // One operand.
  neg, abs, bitwise_not, floor, ceil, round, trunc,
  exp, expm1, log, log1p, sqrt, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh,
  erf, erfc, erfcx, ndtri, lgamma, digamma, airy_ai,
  bessel_j0, bessel_j1, bessel_y0, bessel_y1, bessel_i0e, bessel_i1e, bessel_k0e, bessel_k1e,
  // Two operands of the result's dtype. Integer `div` truncates, and `fmod` keeps the dividend's sign.
  add, sub, mul, div, fmod, pow, maximum, minimum,
  atan2, copysign, igamma, igammac, zeta,
  chebyshev_t, chebyshev_u, chebyshev_v, chebyshev_w, hermite_h, hermite_he, laguerre, legendre, nextafter,
  bitwise_and, gcd, bitwise_or, bitwise_xor, shift_left, shift_right,
  // Two operands of one dtype, and a bool result.
  eq, lt, le,
  // A bool, then two operands of the result's dtype.
  where,
};
// clang-format on

/// An elementwise function of operands that broadcast as in NumPy.
struct Map {
  Function function;
};

/// A copy, in the result's dtype.
struct Cast {};

/// The same bits in another dtype of the same size.
struct Bitcast {};

/// Combines along `dims` (ascending), which the result drops. Never `avg`, which needs a global count.
struct Reduce {
  Reduction reduction;
  std::vector<int> dims;
};

/// An inclusive scan.
struct Scan {
  Reduction reduction;
  int dim;
};

/// The int64 indices that sort along `dim`, stably, with NaN as the greatest.
struct Sort {
  int dim;
  bool descending;
};

/// One result of a LAPACK routine, for each matrix of a batch. Operands are float64 matrices with equal batch
/// dims, and so is the result; a vector is a matrix of one row. Pivots count from 1.
struct Linalg {
  // clang-format off
  enum Routine : uint8_t {
    lu, lu_pivots, permutation, cholesky, cholesky_info, ldl, ldl_pivots, qr, qr_scales, reflections,
    eigenvalues, eigenvectors, singular_values, left_singular_vectors, right_singular_vectors,
    // These are linear in their last operand, the right-hand sides.
    lower_solve, upper_solve, ldl_solve,
  };
  // clang-format on
  Routine routine;

  bool is_solve() const { return routine >= lower_solve; }
};

/// A two-operand einsum. Each dim has a label, and each label is in at least two of the three lists.
struct Contract {
  std::vector<int> lhs, rhs, result;
};

struct Reshape {};

/// Result dim i is input dim `order[i]`.
struct Transpose {
  std::vector<int> order;
};

/// Repeats dims of size 1, and adds leading dims.
struct Broadcast {};

struct Slice {
  int dim;
  int64_t start, step;
};

struct Concat {
  int dim;
};

/// In an addressing list: this dim of the table is chosen by the next index operand.
constexpr int kIndexed = -1;

/// Operands: a table, then int64 indices that have the result's rank and broadcast to it.
/// Table dim d is `kIndexed`, or runs along result dim `addressing[d]`. A negative index counts from the end.
struct Gather {
  std::vector<int> addressing;
};

/// The reverse of Gather. Operands: the updates, then their indices; the result is the table.
/// With `combine`, the table starts as that reduction's identity.
/// Without, it starts as one more operand, the last, and the last update to a place stays.
struct Scatter {
  std::vector<int> addressing;
  std::optional<Reduction> combine;
};

/// Moves rows into bins, or with `combines` back out. It is a Scatter or a Gather that can be split along its
/// blocks on both sides, and then is an all-to-all of only the rows that are routed.
///
/// The rows are [group, block, row, feature], and the bins [group, block, bin, place, feature]; one is the
/// first operand and the other the result. What nothing is routed to holds zeros. The other operands are:
/// - [group, block, row]: each row's flat index into [block, bin, place], or -1. Each bin must be filled from
///   its first place on, in the order of the rows.
/// - [group, block, all bins]: how many of each block's rows are in each bin.
struct Route {
  bool combines;
  static constexpr int kBlockDim = 1;
};

/// A user's claim about how an operator shards.
struct CustomKernel {
  std::vector<std::vector<int>> inputs, results;  ///< A label for each dim, as in an einsum.
  std::map<int, int64_t> sizes;                   ///< Of the labels that can be split.
  Reduction reduction;                            ///< Over the labels that a result lacks.
  std::vector<std::vector<bool>> linear;          ///< Sets of operands in which it is linear together.
  double flops = 0;                               ///< For each combination of the labels' values.
  /// What a rank runs on shards of these types. Null if the operator cannot be run.
  std::function<Body(const std::vector<TensorType>&)> body_for;
};

struct Custom {
  std::shared_ptr<const CustomKernel> kernel;
  int result;
};

/// A result of an operator that has no definition. It needs its inputs whole, and cannot be run.
struct Opaque {};

}  // namespace dtplan::prim

namespace dtplan {

using Primitive =
    std::variant<prim::Input, prim::Constant, prim::Iota, prim::Random, prim::Map, prim::Cast, prim::Reduce,
                 prim::Scan, prim::Contract, prim::Reshape, prim::Transpose, prim::Broadcast, prim::Slice,
                 prim::Concat, prim::Gather, prim::Scatter, prim::Bitcast, prim::Sort, prim::Linalg,
                 prim::Route, prim::Custom, prim::Opaque>;

}  // namespace dtplan
