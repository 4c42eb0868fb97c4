#pragma once

#include "planner/step/model.h"
#include "planner/step/recipe.h"

namespace dtplan {

/// `source` must have been through mark_phases(). The step's inputs begin with the source's. A tensor that a
/// pass adds has an '@' in its name.
Model apply_recipe(const Model& source, const Recipe& recipe);

}  // namespace dtplan
