#pragma once

#include <nlohmann/json_fwd.hpp>

#include "planner/compare/plan_diff.h"
#include "planner/explain/explanation.h"
#include "planner/explain/overview.h"

namespace dtplan::io {

/// What `explain --json` prints. `explanations` is null if no name was given, and `what_if` if no pin was.
std::string explain_json(const AxisRoles& roles, const std::vector<Explanation>* explanations,
                         const PlanDiff* what_if);

/// Its parts, which the report's page shows too.
nlohmann::ordered_json overview_json(const PlanIndex& index, const Overview& overview);
nlohmann::ordered_json explanation_json(const PlanIndex& index, const Explanation& explanation);

}  // namespace dtplan::io
