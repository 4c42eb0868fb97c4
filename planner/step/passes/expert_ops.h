#pragma once

#include "planner/ir/graph.h"

/// The operators of a dropless mixture of experts, which only raise_experts() makes.
///
/// Between them a tensor is ragged. It has a row for every pair of a token and an expert, at token * experts
/// + expert, but only the pairs that the router chose are stored, moved or multiplied; the others read as
/// zeros. So no op needs a capacity or looks at another token, and values are the same on any mesh. A ragged
/// tensor that is split by tokens lies where attention left it, one that is split by experts lies where their
/// weights do, and the all-to-all between the two is an ordinary reshard.
namespace dtplan::experts {

using OperationPtr = std::shared_ptr<const Operation>;

/// `indices` is [..., choices] throughout, and names no expert twice for one token.

/// (x, indices): x has a row for each token, or one for each of a token's choices. Gives them as ragged rows.
OperationPtr dispatch(const TensorType& x, const TensorType& indices, int64_t experts);
/// (rows, indices): the reverse. With `sums`, a token's rows are added up.
OperationPtr combine(const TensorType& rows, const TensorType& indices, int64_t experts, bool sums);

/// (table, indices): each ragged row is its expert's row of the table, as for a bias.
OperationPtr lookup(const TensorType& table, const TensorType& indices);
/// (rows): the reverse, the sum of each expert's rows.
OperationPtr sum_by_expert(const TensorType& rows, int64_t experts);

/// (rows, weights): each row times its expert's matrix. The weights are [experts, in, out], or if
/// `is_transposed` [experts, out, in].
OperationPtr matmul(const TensorType& rows, const TensorType& weights, bool is_transposed);
/// (left, right): for each expert, the transpose of its left rows times its right ones, as for a weight's
/// gradient.
OperationPtr outer(const TensorType& left, const TensorType& right, int64_t experts);

/// Says in the types of the graph's tensors, and of its ops' values, which are ragged. It comes after every
/// other pass.
void mark_ragged(Graph& graph, double imbalance);

}  // namespace dtplan::experts
