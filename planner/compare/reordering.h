#pragma once

#include "planner/models/model.h"

namespace dtplan {

/// If `model` is `old` but for names and order, puts its ops, weights and gradients in the order of their
/// partners. The peak, the overlap and the blocks to recompute all depend on the order.
void adopt_order(Model& model, const Model& old);

/// The same for a graph whose backward pass is derived. That pass adds up a tensor's gradients in the order
/// of its readers, so another order of `forward` gives other wiring, which no reordering undoes. `step` is
/// `forward` with its backward pass and all its pins. Returns whether `forward` changed, and so must be
/// differentiated again.
bool adopt_forward_order(Model& forward, const Model& step, const Model& old_step);

}  // namespace dtplan
