#pragma once

#include "planner/models/model.h"
#include "planner/step/passes/recipe.h"

namespace dtplan {

/// `source` must have been through mark_phases(). The step's inputs begin with the source's. A tensor that a
/// pass adds has an '@' in its name.
Model apply_recipe(const Model& source, const Recipe& recipe);

}  // namespace dtplan
