#pragma once

#include <vector>

#include "planner/plan/formulation.h"

namespace dtplan {

/// The choices of PyTorch's eager DTensor. It goes op by op, and takes the strategy
/// that is cheapest to redistribute the operands for, with no thought for later ops. Nothing that was moved
/// is kept. An input with no pin starts as it would under DDP.
std::vector<std::vector<int>> eager_states(const Formulation& formulation);

}  // namespace dtplan
