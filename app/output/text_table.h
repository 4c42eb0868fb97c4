#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "planner/io/text/escapes.h"

namespace dtplan::app {

using Rows = std::vector<std::vector<std::string>>;

/// Aligns columns. `alignment` has a '<' or a '>' for each.
std::string format_table(std::string_view alignment, const Rows& rows);

}  // namespace dtplan::app
