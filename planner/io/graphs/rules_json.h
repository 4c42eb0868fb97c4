#pragma once

#include "planner/io/text/json.h"
#include "planner/models/model.h"

namespace dtplan::io {

/// Adds the operators in a list of rules, as under "ops" in a dtplan.rules/1 file or "rules" in a graph.
void add_rules(const Field& list, CustomRules& rules);

}  // namespace dtplan::io
