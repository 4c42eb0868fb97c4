#pragma once

#include "planner/ir/graph.h"

namespace dtplan {

/// By node: whether trainers run it in fp8. Those are the three matmuls of each large linear layer in 16
/// bits, but not the head's. No name is looked at.
std::vector<bool> fp8_matmuls(const Graph& graph);

/// Has those priced in fp8. Throws if there are none.
void mark_fp8(Graph& graph, Fp8 recipe);

/// By tensor that owns its storage: whether the forward pass keeps it for fp8 matmuls alone.
std::vector<bool> saved_for_fp8(const Graph& graph);

}  // namespace dtplan
