#include "planner/io/text/markup.h"

#include <fmt/core.h>
#include <simdjson.h>

#include <bit>

#include "planner/io/text/text_table.h"

namespace dtplan::io {
namespace {

/// A path on disk, or a message that quotes part of a name, need not be UTF-8.
std::string as_characters(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const int length = std::max(1, std::countl_one(static_cast<unsigned char>(bytes[0])));
    const std::string_view letter = bytes.substr(0, length);
    const bool is_character = simdjson::validate_utf8(letter) && letter != "\uFFFE" && letter != "\uFFFF";
    text += is_character ? letter : "?";
    bytes.remove_prefix(is_character ? letter.size() : 1);
  }
  return text;
}

std::string with_entities(std::string_view text, std::string_view special) {
  std::string result;
  for (const char letter : as_characters(text)) {
    if (letter == '<' || letter == '>' || letter == '&') {
      result += letter == '<' ? "&lt;" : letter == '>' ? "&gt;" : "&amp;";
    } else if (special.find(letter) != std::string_view::npos) {
      result += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      result += letter == '\n' ? "\n" : printable({&letter, 1});
    }
  }
  return result;
}

}  // namespace

std::string xml_text(std::string_view text) { return with_entities(text, "\"'"); }

std::string markdown_text(std::string_view text) { return with_entities(printable(text), "\\`*_[]|~$@#"); }

std::string markdown_code(std::string_view text) {
  if (text.empty()) return "";
  // Renderers disagree on how a code span holds these, but all of them read entities in a <code>.
  if (text.find_first_of("`|\\<&") != std::string_view::npos)
    return "<code>" + markdown_text(text) + "</code>";
  return "`" + as_characters(printable(text)) + "`";
}

}  // namespace dtplan::io
