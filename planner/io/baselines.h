#pragma once

#include <string>
#include <vector>

#include "planner/io/documents.h"

namespace dtplan::io {

/// Each file as it is named, and for each folder the plans in it at any depth, sorted. A .json that mentions
/// the plan format and cannot be parsed counts as one, so that a bad merge is not passed over.
std::vector<Path> find_baselines(const std::vector<std::string>& files_or_folders);

/// As open_plan(), but the summary is taken as it stands, since another release may have worked it out.
Document open_old_plan(const Path& path);

/// Only the origin, which is all that is needed to replace a plan that can no longer be read whole.
Origin open_origin(const Path& plan);

/// Throws if writing a report there would replace a graph, a plan, or any other JSON but an earlier report.
void check_report_destination(const Path& path);

}  // namespace dtplan::io
