#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "planner/ir/reduction.h"

/// The operations that every operator is written in. Each has one sharding rule and one kernel a backend.
/// A primitive's result type is held by its Step, not here.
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

/// Float64 values in (0, 1) that depend only on the seed, the node, `draw` and the element's global index.
struct Random {
  int draw;
};

// clang-format off
enum class Function : uint8_t {
  // One operand.
  neg, abs, bitwise_not, floor, ceil, round, trunc,
  exp, expm1, log, log1p, sqrt, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh,
  erf, erfc, lgamma,
  // Two operands of the result's dtype. Integer `div` truncates, and `fmod` keeps the dividend's sign.
  add, sub, mul, div, fmod, pow, maximum, minimum, atan2, copysign, nextafter,
  bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right,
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

/// A result of an operator that has no definition. It needs its inputs whole, and cannot be run.
struct Opaque {};

}  // namespace dtplan::prim

namespace dtplan {

using Primitive =
    std::variant<prim::Input, prim::Constant, prim::Iota, prim::Random, prim::Map, prim::Cast, prim::Reduce,
                 prim::Scan, prim::Contract, prim::Reshape, prim::Transpose, prim::Broadcast, prim::Slice,
                 prim::Concat, prim::Gather, prim::Scatter, prim::Opaque>;

}  // namespace dtplan
