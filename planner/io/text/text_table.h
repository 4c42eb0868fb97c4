#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dtplan::io {

using Rows = std::vector<std::vector<std::string>>;

/// Aligns columns. `alignment` has a '<' or a '>' for each.
std::string format_table(std::string_view alignment, const Rows& rows);

/// Replaces control characters, so that a name from a file cannot steer a terminal.
std::string printable(std::string_view text);

}  // namespace dtplan::io
