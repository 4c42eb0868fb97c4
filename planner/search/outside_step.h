#pragma once

#include <vector>

#include "planner/search/planner.h"

/// What a plan for PyTorch leaves to PyTorch's own optimizer.
namespace dtplan {

/// The recipes of the step itself. PyTorch's optimizer runs after it, and is no part of it.
RecipeOptions recipes_in_step(const PlanOptions& options);

/// The parameters once for each tensor of their type and placement that PyTorch's optimizer keeps, as indices
/// into the graph's inputs. A plan leaves room for those.
std::vector<int> state_outside_step(const Graph& graph, const PlanOptions& options);

/// Their bytes on the fullest rank.
int64_t state_bytes_outside_step(const Plan& plan, const PlanOptions& options);

}  // namespace dtplan
