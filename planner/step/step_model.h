#pragma once

#include "planner/plan/plan.h"

namespace dtplan {

/// A plan with no choices yet, whose step is `source` with `recipe` applied. Throws if the recipe does not
/// suit the graph.
Plan blank_plan(Model source, const Recipe& recipe, const Mesh& mesh, const Cluster& cluster);

/// `source` must have been through mark_phases(). The step's inputs begin with the source's. A tensor that a
/// pass adds has an '@' in its name.
Model apply_recipe(const Model& source, const Recipe& recipe);

/// The tensor of `source` that one of the step is, or is named after; kNone if there is none.
TensorId source_tensor(const Graph& source, std::string name);

/// The node of the source graph that one of the step is or repeats. A random op draws as that one does.
int source_node(const Plan& plan, int node);

}  // namespace dtplan
