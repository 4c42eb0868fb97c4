#include "app/output/markup.h"

#include <fmt/core.h>

#include <algorithm>

#include "planner/io/text/text_table.h"

namespace dtplan::io {
namespace {

std::string with_entities(std::string_view text, std::string_view special) {
  std::string result;
  for (const char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      result += letter == '<' ? "&lt;" : letter == '>' ? "&gt;" : "&amp;";
    } else if (special.find(letter) != std::string_view::npos) {
      result += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      result += letter;
    }
  }
  return result;
}

}  // namespace

std::string xml_text(std::string_view text) {
  std::string lines;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.size(), text.find('\n', start));
    lines += (start == 0 ? "" : "\n") + printable(text.substr(start, end - start));
    start = end + 1;
  }
  return with_entities(lines, "\"'");
}

std::string markdown_text(std::string_view text) { return with_entities(printable(text), "\\`*_[]|~$@#"); }

std::string markdown_code(std::string_view text) {
  if (text.empty()) return "";
  // Renderers disagree on how a code span holds these, but all of them read entities in a <code>.
  if (text.find_first_of("`|\\<&") != std::string_view::npos)
    return "<code>" + markdown_text(text) + "</code>";
  return "`" + printable(text) + "`";
}

}  // namespace dtplan::io
