#pragma once

#include "planner/models/model.h"

namespace dtplan {

/// Merges each chain of pointwise ops and reductions into one op, as a compiler would, so that what stays
/// inside a chain takes no memory and no traffic. A chain stops where a collective may be wanted.
Model with_fused_chains(const Model& model);

}  // namespace dtplan
