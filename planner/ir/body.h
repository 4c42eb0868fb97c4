#pragma once

#include <optional>
#include <vector>

#include "planner/ir/primitive.h"
#include "planner/ir/tensor_type.h"

namespace dtplan {

/// One application of a primitive, as in a JAX jaxpr. Its result is the value whose id is the equation's
/// index.
struct Equation {
  Primitive primitive;
  std::vector<int> operands;
  TensorType type;

  template <class P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }
};

struct ValueDim {
  int value;
  int dim;
};

/// How a matmul's operands are scaled into float8. It changes only its price.
enum class Fp8 : uint8_t { none, delayed, tensorwise, rowwise, blockwise, mxfp8 };

/// What an operator computes for one set of arguments, on whole tensors: a straight-line program in SSA form.
/// Its shapes, legal shardings, cost, gradient and execution all follow from this.
struct Body {
  std::vector<Equation> equations;  ///< Begins with an Input for each slot.
  std::vector<int> results;
  std::vector<bool> reads;  ///< By slot: false if only the input's type is used.
  /// Dims that the operator's fused kernel cannot split, though its primitives could.
  std::vector<ValueDim> whole_dims;
  /// The rows of a lower-triangular problem, whose upper half a fused kernel skips.
  std::optional<ValueDim> causal_rows;
  /// Of attention: the most keys that a row sees, and the length of the diagonal blocks that it stays within.
  /// 0 is no limit.
  int64_t window = 0, chunk = 0;
  /// The share of its contractions' arithmetic that is not on zeros, which the fused kernel skips.
  double dense_share = 1;
  /// Its contractions are those of one fused attention kernel, or of that kernel's backward pass.
  bool is_attention = false;
  Fp8 fp8 = Fp8::none;
  int cast_slot = -1;  ///< Of a weight that is in fp8 already, since its last update.

  int input_count() const { return count(reads); }
  const TensorType& result_type(int index) const { return equations[results[index]].type; }

  template <class P>
  bool contains() const {
    for (const Equation& equation : equations) {
      if (equation.as<P>() != nullptr) return true;
    }
    return false;
  }

  /// Whether the results only look at the elements of one input, and so need no time and no storage.
  bool is_view() const;
  bool can_run() const;
  /// The first slot that is read, or -1.
  int first_read_slot() const;
  /// Dead-code elimination: drops the equations that no result depends on, and fills in `reads`.
  void prune(int inputs);
};

}  // namespace dtplan
