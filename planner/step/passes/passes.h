#pragma once

#include "planner/ir/graph.h"
#include "planner/models/model.h"
#include "planner/ops/registry/registry.h"
#include "planner/step/passes/recipe.h"

namespace dtplan {

/// Gives a module path to each node that has none, as in a joint graph, from which PyTorch drops them.
/// A node that reads a parameter, or makes its gradient, is in that parameter's module.
/// Any other node is in the module of its most recent operand.
void derive_module_paths(Graph& graph);

/// The same graph with every floating-point tensor in float64.
Graph in_float64(const Graph& graph, const std::shared_ptr<const Registry>& registry);

/// Activation checkpointing, also called rematerialization (Chen et al., 2016). The forward pass keeps each
/// block's input and what the recipe's level names, and the backward pass recomputes the other activations
/// just before it needs them. A fused recipe also drops the result of a pointwise op that is cheap to make
/// inside its reader's kernel. Pinned tensors are always kept.
Model with_recomputation(const Model& model, const Recipe& recipe);

/// The logits of a training step, if its head makes them larger than what they are made from.
std::optional<TensorId> logits_of(const Graph& graph);
/// Runs the head, the loss and their backward ops on one chunk of the tokens after another, so that the
/// logits are never whole. The backward pass makes each chunk's logits again. A chunk is every n-th token,
/// which leaves any split of the batch or the sequence as it is. Throws if the loss cannot be cut so.
Model with_chunked_loss(const Model& model, int chunks);

/// The heads of the first attention op whose queries share keys; {0, 0} if there is none.
struct SharedHeads {
  int64_t queries = 0, keys = 0;
};
SharedHeads shared_heads(const Graph& graph);
/// Attention with shared keys reads so many copies of each key and value head, whose gradients are summed. A
/// mesh axis larger than the key heads can then split the heads. Throws if no op can.
Model with_key_head_copies(const Model& model, int copies);

/// Greedy producer-consumer fusion, in program order: merges each chain of pointwise ops and reductions into
/// one op, as a compiler would, so that what stays inside a chain takes no memory and no traffic. A chain
/// stops where a collective may be wanted, and at the end of a stage.
Model with_fused_chains(const Model& model, const Recipe& recipe = {});
/// By node: whether fusion under this recipe may put it in one kernel with its neighbours.
std::vector<bool> fusible_nodes(const Graph& graph, const Recipe& recipe);
/// Whether the forward pass reduces activations to a scalar more than once; see Recipe::separates_losses.
bool has_several_losses(const Graph& graph);

}  // namespace dtplan
