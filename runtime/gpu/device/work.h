#pragma once

#include <compare>
#include <string>
#include <variant>
#include <vector>

#include "planner/ir/reduction.h"
#include "planner/ir/tensor_type.h"

/// What a GPU can be asked to do. Each says which tensors it is given: first those it reads, then those it
/// writes. Strides count elements.
namespace dtplan::runtime::gpu {

// NOLINTBEGIN(modernize-use-nullptr): it mistakes the 0 that a defaulted <=> compares with.

/// Generated CUDA C++, in the terms of kernels/fused.
struct Kernel {
  std::string code;  ///< From the parameter list on.
  int64_t blocks;
  int threads;
  bool needs_special_functions;

  /// Its definition, under a name that depends only on the code.
  std::string definition() const;
  std::string name() const;
  auto operator<=>(const Kernel&) const = default;
};

/// a[batch, m, k], b[batch, k, n] -> dense [batch, m, n], accumulated in float32 or better.
struct Gemm {
  struct Operand {
    bool is_row_major;
    int64_t leading, batch_stride;
    int alignment;  ///< Of its address, in bytes.
    auto operator<=>(const Operand&) const = default;
  };
  DType dtype;
  int64_t batches, m, n, k;
  Operand a, b;
  auto operator<=>(const Gemm&) const = default;
};

/// A dense vector of float32, float64 or int64 -> one element.
struct Total {
  DType dtype;
  Reduction::Kind kind;
  int64_t length;
  auto operator<=>(const Total&) const = default;
};

/// Dense [rows, length] of float64 or int64 -> each row's inclusive scan.
struct RowScan {
  DType dtype;
  Reduction::Kind kind;
  int64_t rows, length;
  auto operator<=>(const RowScan&) const = default;
};

/// Sorts dense int64 [length, 3] in place, in lexicographic order. Its one tensor is listed among the writes.
struct TripleSort {
  int64_t length;
  auto operator<=>(const TripleSort&) const = default;
};

struct TensorDescriptor {
  DType dtype;
  Shape sizes, strides;
  auto operator<=>(const TensorDescriptor&) const = default;
};

/// Tensors are [batch, heads, rows, features].
/// Forward: query, key, value, any bias -> output, float32 log-sum-exp.
/// Backward: query, key, value, any bias, output, its gradient, log-sum-exp -> three gradients.
struct Attention {
  /// Which corner the diagonal of a causal mask runs into.
  enum Causal : uint8_t { no, top_left, bottom_right };
  bool is_backward, has_bias;
  Causal causal;
  float scale;
  std::vector<TensorDescriptor> tensors;
  auto operator<=>(const Attention&) const = default;
};

/// Tensors are [batch, channels, space...]. Groups follow from the channel counts.
struct Convolution {
  /// input, weight -> output; output's gradient, weight -> input's; output's gradient, input -> weight's.
  enum Pass : uint8_t { forward, input_gradient, weight_gradient };
  Pass pass;
  Shape stride, dilation, padding;
  std::vector<TensorDescriptor> tensors;
  auto operator<=>(const Convolution&) const = default;
};

// NOLINTEND(modernize-use-nullptr)

using Work = std::variant<Kernel, Gemm, Total, RowScan, TripleSort, Attention, Convolution>;

}  // namespace dtplan::runtime::gpu
