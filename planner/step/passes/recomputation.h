#pragma once

#include "planner/models/model.h"
#include "planner/step/passes/recipe.h"

namespace dtplan {

/// The backward pass makes again, just before it needs them, the activations that the recipe does not keep.
/// A fused recipe keeps no result of a pointwise op that is cheap to make inside its reader's kernel.
/// Pinned tensors are always kept.
Model with_recomputation(const Model& model, const Recipe& recipe);

}  // namespace dtplan
