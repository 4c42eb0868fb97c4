#pragma once

#include "planner/plan/plan.h"

namespace dtplan::runtime {

/// The graph's ops in order on one rank. The search has no hand in it.
Plan unsharded_plan(const Plan& plan);

/// The step with no recomputation, no fusion and one micro-batch, so that the proof covers those passes too.
/// Random ops draw anew in each micro-batch, so with those the micro-batches stay. Without its update,
/// the step gives the gradients that the optimizer would have taken.
Plan reference_plan(const Plan& plan, bool with_update = true);

}  // namespace dtplan::runtime
