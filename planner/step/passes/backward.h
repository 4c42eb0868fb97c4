#pragma once

#include "planner/models/model.h"

namespace dtplan {

/// Reverse-mode automatic differentiation over the graph: each op, from last to first, gets a backward(NAME)
/// op, and the gradients of a tensor with several readers are summed.
///
/// Adds the backward pass of the graph's loss, and returns a gradient for each parameter that requires one
/// and that the loss depends on, or for each floating-point input if there are no parameters. If the graph
/// has gradients, they are kept where autograd recorded them, and otherwise those alone are derived anew.
///
/// An op's gradients come from its definition's `derivative`, or else from a backward(NAME) op.
void add_backward_pass(Model& model);

/// The first output that is not a new version of an input. Throws unless it is a floating-point scalar.
int loss_output(const Graph& graph);

}  // namespace dtplan
