#pragma once

#include <string>

#include "planner/plan/plan.h"

/// A plan's choices as diffs, explanations and traces all spell them.
namespace dtplan {

/// "S(0),R"
std::string placement_words(const Plan& plan, TensorId tensor, const Placement& placement);
/// "S(0),R R,S(0) -> S(0),S(1)", over the operands that are read.
std::string strategy_words(const Plan& plan, const Node& node, const Strategy& strategy);

}  // namespace dtplan
