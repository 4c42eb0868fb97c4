#pragma once

#include "planner/step/model.h"

namespace dtplan {

/// If `model` is `old` but for names and order, puts its ops in the order of their partners. The peak, the
/// overlap and the blocks to recompute all depend on the order.
void adopt_order(Model& model, const Model& old);

}  // namespace dtplan
