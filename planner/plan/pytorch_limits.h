#pragma once

#include "planner/plan/program.h"

/// What the Python package can run. It calls PyTorch's own kernel on each rank's shards where that is right,
/// and otherwise goes through the op's primitives.
namespace dtplan {

/// Whether calling the node's operator on a rank's shards, with its other arguments as they are, gives that
/// rank's shards of the results.
bool is_plain_call(const Model& model, const Node& node, const ShardedBody& sharded);
/// Whether it is an attention op that would be such a call, given the positions of its rows and keys.
bool is_attention_by_position(const Model& model, const Node& node, const ShardedBody& sharded);

/// False for a split that only dtplan's own kernels can follow.
bool pytorch_can_split(const Body& body, const Split& split);

/// Throws a Rejection that names the first tensor or step which PyTorch cannot hold or run.
void check_pytorch_can_run(const Program& program);

}  // namespace dtplan
