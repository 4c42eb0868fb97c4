#pragma once

#include "planner/ops/registry/registry.h"

namespace dtplan {

/// did_you_mean(), for an operator that may be written with no namespace or no overload.
std::string operator_hint(const Registry& registry, std::string_view written);

}  // namespace dtplan
