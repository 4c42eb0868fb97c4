#pragma once

#include <string>
#include <vector>

#include "planner/explain/explanation.h"
#include "planner/explain/overview.h"

/// What `explain` prints.
namespace dtplan::io {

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

}  // namespace dtplan::io
