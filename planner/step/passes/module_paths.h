#pragma once

#include "planner/ir/graph.h"

namespace dtplan {

/// Gives a module path to each node that has none, as in a joint graph, from which PyTorch drops them.
/// A node that reads a parameter, or makes its gradient, is in that parameter's module.
/// Any other node is in the module of its most recent operand.
void derive_module_paths(Graph& graph);

}  // namespace dtplan
