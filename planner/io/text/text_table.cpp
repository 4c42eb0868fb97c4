#include "planner/io/text/text_table.h"

#include <algorithm>

namespace dtplan::io {
namespace {

size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(
      result, [](unsigned char byte) { return byte < ' ' || byte == 0x7F; }, '?');
  return result;
}

std::string format_table(std::string_view alignment, const Rows& rows) {
  std::vector<size_t> widths(alignment.size());
  for (const std::vector<std::string>& row : rows) {
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], width_of(row[column]));
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - width_of(row[column]), ' ');
      text += alignment[column] == '>' ? padding + printable(row[column]) : printable(row[column]) + padding;
      text += "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace dtplan::io
