#pragma once

#include <unordered_set>

#include "planner/ops/graph_builder.h"

namespace dtplan {

/// float32 for "complex64", and so on. Nothing for a name that is not a complex dtype's.
std::optional<DType> complex_part_type(std::string_view name);

/// Lowers complex tensors as a graph is read. Each becomes a real tensor with one more dim, of size 2, as
/// torch.view_as_real gives it, and each op on one becomes real ops. Gradients then follow PyTorch's
/// convention by themselves. A complex number among an op's arguments is the list of its two parts.
class ComplexPairs {
 public:
  explicit ComplexPairs(GraphBuilder& builder) : builder_(builder) {}

  void mark(TensorId pairs) { tensors_.insert(pairs); }
  bool is_complex(TensorId tensor) const { return tensors_.contains(tensor); }

  /// If the op takes or makes a complex tensor, adds its real form and returns true, or throws if it has
  /// none. `declares_complex` says that the file gives a result a complex dtype; `spec` has its pairs' type.
  bool add_node(const NodeSpec& spec, bool declares_complex);

 private:
  GraphBuilder& builder_;
  std::unordered_set<TensorId> tensors_;
};

}  // namespace dtplan
