#pragma once

#include "planner/models/model.h"

namespace dtplan {

/// Turns each mixture of experts that is written with a sort and grouped matmuls, as in transformers and
/// torchtitan, or with a look-up of each choice's weights, into the ragged ops of expert_ops.h. Nothing if
/// the model has none.
///
/// Such code sorts all tokens' choices by expert, which ties every token to every other, and so leaves no way
/// to split the batch. But the order only brings each expert's rows together, and is undone at the end. An
/// abstract interpretation follows each `topk`'s indices through the forward and the backward pass, and gives
/// every tensor that comes of them a role: the sorting permutation, its inverse, the experts' offsets, rows
/// in sorted order. A look-up through the permutation is then a dispatch, a write through it a combine, and
/// an op that treats rows one by one is the same op on ragged rows. If anything else looks at a sorted
/// tensor, that mixture stays as written.
std::optional<Model> raise_experts(const Model& model);

}  // namespace dtplan
