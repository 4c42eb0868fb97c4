#pragma once

#include <string>
#include <vector>

#include "planner/io/origin.h"

namespace dtplan::io {

/// Each file as it is named, and for each folder the plans in it at any depth, sorted. A .json that mentions
/// the plan format and cannot be parsed counts as one, so that a bad merge is not passed over.
std::vector<Path> find_baselines(const std::vector<std::string>& files_or_folders);

/// Only the origin, which is all that is needed to replace a plan that can no longer be read whole.
Origin open_origin(const Path& plan);

/// Throws if writing a report there would replace a graph, a plan, or any other JSON but an earlier report.
void check_report_destination(const Path& path);

}  // namespace dtplan::io
