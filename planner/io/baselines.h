#pragma once

#include <string>
#include <vector>

#include "planner/io/documents.h"

namespace dtplan::io {

/// Each file as it is named, and for each folder the plans in it at any depth and through links, sorted. A
/// .json that is empty or cannot be parsed counts as one, as does a link to nothing, so that a damaged
/// baseline is not passed over.
std::vector<Path> find_baselines(const std::vector<std::string>& files_or_folders);

}  // namespace dtplan::io
