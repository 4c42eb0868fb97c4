#pragma once

#include "planner/step/passes/microbatches.h"
#include "planner/step/passes/recipe.h"

namespace dtplan {

/// Ends a training step: accumulates outputs over the micro-batches, and puts the optimizer's updates in
/// place of the parameters' gradients. The updates come last, as they must where gradients are clipped by
/// their norm. SGD is w -= lr g. AdamW (Loshchilov and Hutter, 2019) at step t is
///   m = b1 m + (1 - b1) g,   v = b2 v + (1 - b2) g^2,
///   w = w (1 - lr decay) - lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps).
Model with_sums_and_updates(MicrobatchModel step, const Recipe& recipe);

/// What an input of kind optimizer_state holds.
struct OptimizerState {
  enum Kind : uint8_t { master_weights, first_moment, second_moment, step_count };
  Kind kind;
  int parameter;  ///< An index into the graph's inputs; kNone for the step count.
};
OptimizerState optimizer_state(const Graph& graph, int input);

}  // namespace dtplan
