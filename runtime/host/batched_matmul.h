#pragma once

#include <vector>

#include "planner/ir/primitive.h"

namespace dtplan::runtime {

/// Transpose-transpose-GEMM-transpose (TTGT): any two-operand einsum is a matmul of [batches, m, k] by
/// [batches, k, n], once its dims are in order.
struct BatchedMatmul {
  int64_t batches, m, n, k;
  std::vector<int> lhs_order, rhs_order;  ///< The transposes that put the operands so.
  Shape output_shape;                     ///< [batches, m, n], with the dims of each apart again.
  std::vector<int> result_order;          ///< The transpose from that to the result.
};

/// Throws if the shapes give one label two sizes.
BatchedMatmul as_batched_matmul(const prim::Contract& contract, const Shape& lhs, const Shape& rhs);

}  // namespace dtplan::runtime
