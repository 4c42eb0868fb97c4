#pragma once

#include <optional>

#include "planner/search/planner.h"

/// What the options leave for a step's tensors.
namespace dtplan {

/// The recipes of the step itself, which has no update if the optimizer runs after it.
RecipeOptions recipes_in_step(const PlanOptions& options);

/// The state that a plan of `graph` leaves room for.
std::optional<OutsideState> outside_state(const Graph& graph, const Mesh& mesh, const PlanOptions& options);

/// The limit on Summary::tensor_bytes() for a plan in which NCCL takes `nccl`.
std::optional<int64_t> tensor_limit(const PlanOptions& options, int64_t nccl);
/// The same limit, for a plan whose collectives are not known yet. It expects a communicator for each axis,
/// and for each run of axes that ends with the innermost, and all-to-alls along an axis named ep.
std::optional<int64_t> expected_limit(const PlanOptions& options, const Mesh& mesh);

}  // namespace dtplan
