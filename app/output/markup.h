#pragma once

#include <string>
#include <string_view>

/// Each makes any bytes at all stand as plain text.
namespace dtplan::io {

/// For an element's text or a quoted attribute. Each line goes through printable().
std::string xml_text(std::string_view text);

/// On one line, in a paragraph or a table's cell.
std::string markdown_text(std::string_view text);
/// Likewise, in a fixed font.
std::string markdown_code(std::string_view text);

}  // namespace dtplan::io
