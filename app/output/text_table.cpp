#include "app/output/text_table.h"

#include <algorithm>

namespace dtplan::app {
namespace {

size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string format_table(std::string_view alignment, const Rows& rows) {
  Rows shown = rows;
  std::vector<size_t> widths(alignment.size());
  for (std::vector<std::string>& row : shown) {
    for (size_t column = 0; column < row.size(); ++column) {
      row[column] = io::printable(row[column]);
      widths[column] = std::max(widths[column], width_of(row[column]));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : shown) {
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - width_of(row[column]), ' ');
      text += alignment[column] == '>' ? padding + row[column] : row[column] + padding;
      text += "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace dtplan::app
