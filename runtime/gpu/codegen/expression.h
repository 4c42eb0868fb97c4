#pragma once

#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "planner/ir/primitive.h"
#include "runtime/gpu/codegen/lattice.h"

/// Lazy evaluation, for kernel fusion. An op's equations build one expression DAG over shards that have not
/// been computed yet, which becomes as few kernels as its reductions and library calls allow.
namespace dtplan::runtime::gpu {

struct Expression;
using Lazy = std::shared_ptr<Expression>;

/// An address, before the arena is laid out.
struct Place {
  int buffer = -1;
  int64_t offset = 0;  ///< In bytes.
  bool operator==(const Place&) const = default;
};

struct Stored {
  Place place;
  Shape strides;
};

/// Not for a generated kernel: `make` records what computes it, and gives its value.
struct Deferred {
  std::function<Lazy()> make;
};

/// The lattice's numbers, as an int64 vector.
struct Sequence {
  Lattice numbers;
};

/// Operands: a seed, a random stream, and a place in it.
struct Uniform {};

/// Where the operand, an index into a dim of `size`, is among those held; -1 if it is not.
struct Locate {
  int64_t size;
  Lattice held;
};

/// Combines along the last dim, in float32, float64 or int64.
struct Fold {
  Reduction::Kind kind;
  prim::Constant identity;
  /// Whether that dim is innermost in memory, so that neighbouring threads should share a row.
  bool is_cooperative;
};

struct Expression {
  /// A Slice's start is local. A Gather's indices are local too, and -1 gives zero.
  std::variant<Stored, Deferred, Sequence, Uniform, Locate, Fold, prim::Constant, prim::Map, prim::Cast,
               prim::Bitcast, prim::Reshape, prim::Transpose, prim::Broadcast, prim::Slice, prim::Gather>
      form;
  TensorType type;
  std::vector<Lazy> operands{};
  int depth = 0;

  template <class Form>
  const Form* as() const {
    return std::get_if<Form>(&form);
  }
  const Shape& shape() const { return type.shape; }
  int64_t elements() const { return element_count(type.shape); }
  /// Whether it is stored row-major with no gaps.
  bool is_dense() const;
  /// Becomes Stored, if it only looks at an operand that is and strides can say how.
  void become_view_if_possible();
};

Lazy make(Expression expression);
Lazy stored_at(Place place, TensorType type, Shape strides);
Lazy deferred(TensorType type, std::function<Lazy()> work);

Lazy real(double value, DType dtype);
Lazy integer(int64_t value, DType dtype = DType::int64);
/// What changes nothing when it is combined with an element of `dtype`.
Lazy identity_of(const Reduction& reduction, DType dtype);
/// The lattice's numbers along `dim` of a tensor of `rank` dims, the others of size 1.
Lazy sequence_along(const Lattice& numbers, int dim, int rank);
/// Each element's row-major place in the whole tensor.
Lazy global_offsets(const Region& region);

/// Operands broadcast, and have one dtype but for a condition.
Lazy map(prim::Function function, std::vector<Lazy> operands);
Lazy cast(const Lazy& x, DType dtype);
Lazy reshape(const Lazy& x, const Shape& shape);
Lazy transpose(const Lazy& x, const std::vector<int>& order);
Lazy broadcast(const Lazy& x, const Shape& shape);
Lazy slice(const Lazy& x, int dim, int64_t start, int64_t length, int64_t step = 1);
/// Along `dims`, which are ascending and are dropped.
Lazy reduce(const Lazy& x, const Reduction& reduction, const std::vector<int>& dims);

/// float32, float64 or int64.
constexpr DType number_type(DType dtype) { return is_floating(dtype) ? compute_type(dtype) : DType::int64; }
prim::Function function_of(Reduction::Kind kind);

}  // namespace dtplan::runtime::gpu
