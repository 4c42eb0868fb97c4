#pragma once

#include "planner/plan/program.h"

namespace dtplan::runtime {

/// The step's live ops in order, on one rank. It is built without the search, so it can be the reference.
Program unsharded_program(const StepPtr& step, const Cluster& cluster);

/// The same for the step with no recomputation, no fusion and one micro-batch, so that the proof covers those
/// passes too. Random ops draw anew in each micro-batch, so with those the micro-batches stay. Without its
/// update, the step gives the gradients that the optimizer would have taken.
Program reference_program(const Program& program, bool with_update = true);

}  // namespace dtplan::runtime
