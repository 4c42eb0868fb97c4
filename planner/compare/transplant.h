#pragma once

#include <optional>

#include "planner/search/planner.h"

namespace dtplan {

/// `target` with the very steps of `old`, in their order and priced anew. Nothing if its graph has another
/// form, or if the steps are not legal for it or do not fit.
std::optional<PlannedProgram> transplant(const Plan& old, Plan target);

}  // namespace dtplan
