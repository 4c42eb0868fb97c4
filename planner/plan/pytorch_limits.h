#pragma once

#include "planner/plan/planner.h"

/// What the Python package can run. It calls PyTorch's own kernel on each rank's shards where that is right,
/// and otherwise goes through the op's primitives.
namespace dtplan {

/// Whether calling the node's operator on a rank's shards, with its other arguments as they are, gives that
/// rank's shards of the results.
bool is_plain_call(const Model& model, const Node& node, const ShardedBody& sharded);

/// False for a split that only dtplan's own kernels can follow.
bool pytorch_can_split(const Body& body, const Split& split);

/// The recipes of the step itself. PyTorch's optimizer runs after it, and is no part of it.
RecipeOptions recipes_in_step(const PlanOptions& options);

/// The parameters once for each tensor of their type and placement that PyTorch's optimizer keeps, as indices
/// into the graph's inputs. A plan leaves room for those.
std::vector<int> state_outside_step(const Graph& graph, const PlanOptions& options);

/// Their bytes on the fullest rank.
int64_t state_bytes_outside_step(const Plan& plan, const PlanOptions& options);

/// Throws a Rejection that names the first tensor or step which PyTorch cannot hold or run.
void check_pytorch_can_run(const Plan& plan, const Program& program);

}  // namespace dtplan
