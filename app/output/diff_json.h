#pragma once

#include <string>

#include "planner/compare/plan_diff.h"

namespace dtplan::io {

class LineWriter;

/// What `diff --json` prints, with every change and none folded.
std::string diff_json(const PlanDiff& diff);
/// The same members, for an object that has others too.
void add_diff(LineWriter& out, const PlanDiff& diff);

}  // namespace dtplan::io
