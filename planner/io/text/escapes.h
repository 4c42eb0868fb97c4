#pragma once

#include <string>
#include <string_view>

namespace dtplan::io {

/// Writes as \uXXXX each character past U+007E that steers a terminal, breaks a line, reorders text or has no
/// width. JSON and Python read such an escape in a string as the character itself. Other bytes stay.
std::string escape_invisible(std::string text);

/// Keeps a name from steering a terminal or reordering a line. An ASCII control character or a byte that is
/// not UTF-8 becomes '?'; for the rest, see escape_invisible().
std::string printable(std::string_view text);

}  // namespace dtplan::io
