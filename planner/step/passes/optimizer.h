#pragma once

#include "planner/step/passes/microbatches.h"
#include "planner/step/passes/recipe.h"

namespace dtplan {

/// Ends a step: sums outputs over the micro-batches, and puts the optimizer's updates in place of the
/// parameters' gradients. The updates come last, as they must where gradients are clipped by their norm.
Model with_sums_and_updates(MicrobatchModel step, const Recipe& recipe);

/// What an input of kind optimizer_state holds.
struct OptimizerState {
  enum Kind : uint8_t { master_weights, first_moment, second_moment, step_count };
  Kind kind;
  int parameter;  ///< An index into the graph's inputs; kNone for the step count.
};
OptimizerState optimizer_state(const Graph& graph, int input);

}  // namespace dtplan
