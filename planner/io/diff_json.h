#pragma once

#include <string>

#include "planner/io/check_reports.h"

namespace dtplan::io {

/// What `diff --json` and `check --json` print, with every change and none folded.
std::string diff_json(const PlanDiff& diff);
std::string check_json(const CheckResults& results);

}  // namespace dtplan::io
