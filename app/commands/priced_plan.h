#pragma once

#include <string>

#include "app/output/terminal.h"
#include "planner/io/documents.h"
#include "planner/search/planner.h"

namespace dtplan::app {

/// The plan that was opened from `path`, at the prices that it records.
PlannedProgram lowered(io::Document document, const io::Path& path);

/// A plan file at this build's prices, and how to plan it again.
struct PricedPlan {
  PlannedProgram planned;
  PlanOptions options;
};

/// Warns if the file records other prices. `progress` must outlive the result.
PricedPlan open_priced(const std::string& path, int threads, ProgressLine& progress);

}  // namespace dtplan::app
