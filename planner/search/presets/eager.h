#pragma once

#include "planner/problem/formulation.h"

namespace dtplan {

/// The choices of PyTorch's eager DTensor. It goes op by op, and takes the strategy that is cheapest to
/// redistribute the operands for, with no thought for later ops. Nothing that was moved is kept.
/// An input with no pin starts as it does in `inputs_like`, or if that is empty as it would under DDP.
solver::Choice eager_choice(const Formulation& formulation, const solver::Choice& inputs_like = {});

}  // namespace dtplan
