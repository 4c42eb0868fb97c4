#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string>
#include <vector>

#include "planner/compare/plan_diff.h"
#include "planner/explain/explanation.h"
#include "planner/explain/overview.h"

/// What `explain` prints.
namespace dtplan::app {

std::string overview_text(const PlanIndex& index, const Overview& overview);
/// "layout  FSDP over dp; ...", in lines that fit a terminal.
std::string layout_text(std::string_view heading, const std::vector<LayoutPhrase>& layout);

std::string explanation_text(const PlanIndex& index, const Explanation& explanation);
/// One line each.
std::string subjects_text(const PlanIndex& index, const std::vector<Explanation>& explanations);

/// What kind of figure the runners-up's costs are.
std::string runners_up_basis(const RunnersUp& runners_up);
/// "parameter", "aten.mm.default".
std::string subject_title(const PlanIndex& index, TensorId tensor);

/// What `explain --json` prints. `explanations` is null if no name was given, and `what_if` if no pin was.
std::string explain_json(const AxisRoles& roles, const std::vector<Explanation>* explanations,
                         const PlanDiff* what_if);

/// Its parts, which the report's page shows too.
nlohmann::ordered_json overview_json(const PlanIndex& index, const Overview& overview);
nlohmann::ordered_json explanation_json(const PlanIndex& index, const Explanation& explanation);

}  // namespace dtplan::app
