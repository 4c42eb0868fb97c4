#pragma once

#include <cstdint>
#include <vector>

#include "planner/ir/graph.h"

/// What the passes need to know of a training step. No name is looked at.
namespace dtplan {

/// Which kinds of input a value depends on. In a graph with no parameters, every input is of both.
using Sources = uint8_t;
constexpr Sources kFromBatch = 1;
constexpr Sources kFromWeights = 2;
constexpr Sources kActivation = kFromBatch | kFromWeights;

/// By value of the node's body, given those of the graph's tensors.
std::vector<Sources> value_sources(const Node& node, const std::vector<Sources>& of_tensors);
std::vector<Sources> tensor_sources(const Graph& graph);

/// By tensor: the one whose storage it looks at, through any views.
std::vector<TensorId> storage_roots(const Graph& graph);

bool has_gradients(const Graph& graph);
/// Also if it applies its gradients itself, and so returns none.
inline bool has_backward_pass(const Graph& graph) { return graph.holds_update || has_gradients(graph); }
/// The forward pass ends with the last op that an output other than a gradient needs.
void mark_phases(Graph& graph);

/// Whether it costs more than a pass over its operands: a contraction, an exchange, a sort.
bool is_heavy(const Body& body);
/// Whether a compiler could put it in one kernel with its neighbours.
bool is_fusible(const Node& node, const std::vector<Sources>& sources);

/// The stretches of the forward pass that can be recomputed one at a time, such as a transformer's layers.
struct Blocks {
  std::vector<int> of_node;  ///< kNone before the first block, and from the last contraction of a weight on.
  int count = 0;
};
/// Cuts the forward pass wherever at most one activation is live, and finds the periods in the sequence of
/// the stretches' layer shapes. Stretches that recur together, as attention and an MLP do, are one block.
Blocks find_blocks(const Graph& graph);

/// Liveness, by node: whether some output of the graph depends on its values. Plans leave the others out.
std::vector<bool> live_nodes(const Graph& graph);

/// By tensor: whether a live node reads it, or the graph returns it.
std::vector<bool> needed_tensors(const Graph& graph);

}  // namespace dtplan
