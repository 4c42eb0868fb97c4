#pragma once

#include <vector>

#include "planner/ir/graph.h"

namespace dtplan {

enum class TensorRole : uint8_t {
  activation,
  parameter,
  /// A parameter's gradient that is complete: only the optimizer or the caller still needs it.
  gradient,
  optimizer_state,
  updated_parameter,
};

/// By tensor. A view has the role of what it looks at.
std::vector<TensorRole> tensor_roles(const Graph& graph);

/// By tensor: whether moving it can run behind compute. A weight is there before it is needed, and a gradient
/// is not needed until the step ends; but nothing hides those of the first layer.
std::vector<bool> background_tensors(const Graph& graph, const std::vector<TensorRole>& roles);

/// How many collectives the objective takes to share a bucket, where they move no activation.
int typical_bucket(const Graph& graph);

/// Whether the output is an optimizer's new value for an input, and so takes that input's storage.
bool replaces_input(const Graph& graph, const GraphOutput& output);

}  // namespace dtplan
