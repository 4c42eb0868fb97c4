#include "planner/io/text/escapes.h"

#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>

namespace dtplan::io {
namespace {

struct Range {
  std::string_view first, last;
};

/// UTF-8 sorts as code points do. The joiners U+200C and U+200D are left, since scripts and emoji need them.
constexpr std::array<Range, 9> kInvisible = {{
    {"\x7F", "\x7F"},                  // U+007F, delete
    {"\xC2\x80", "\xC2\x9F"},          // U+0080 to U+009F, the C1 controls
    {"\xD8\x9C", "\xD8\x9C"},          // U+061C, the Arabic letter mark
    {"\xE2\x80\x8B", "\xE2\x80\x8B"},  // U+200B, the zero-width space
    {"\xE2\x80\x8E", "\xE2\x80\x8F"},  // U+200E and U+200F, the direction marks
    // NOLINTNEXTLINE(misc-misleading-bidirectional)
    {"\xE2\x80\xA8", "\xE2\x80\xAE"},  // U+2028 to U+202E: line separators, embeddings and overrides
    {"\xE2\x81\xA0", "\xE2\x81\xAF"},  // U+2060 to U+206F: invisible operators and isolates
    {"\xEF\xBB\xBF", "\xEF\xBB\xBF"},  // U+FEFF, the byte-order mark
    {"\xEF\xBF\xBE", "\xEF\xBF\xBF"},  // U+FFFE and U+FFFF, which XML forbids
}};

/// The length of the invisible character that `text` starts with, or 0.
size_t invisible_length(std::string_view text) {
  for (const auto& [first, last] : kInvisible) {
    const std::string_view letter = text.substr(0, first.size());
    if (first <= letter && letter <= last) return letter.size();
  }
  return 0;
}

unsigned code_point(std::string_view letter) {
  if (letter.size() == 1) return static_cast<unsigned char>(letter[0]);
  unsigned code = static_cast<unsigned char>(letter[0]) & (0x7FU >> letter.size());
  for (const char byte : letter.substr(1)) code = code << 6 | (static_cast<unsigned char>(byte) & 0x3FU);
  return code;
}

}  // namespace

std::string escape_invisible(std::string text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x7F; })) return text;
  std::string escaped;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t length = static_cast<unsigned char>(rest[0]) < 0x7F ? 0 : invisible_length(rest);
    if (length == 0) {
      escaped += rest[0];
    } else {
      escaped += fmt::format("\\u{:04x}", code_point(rest.substr(0, length)));
    }
    rest.remove_prefix(std::max<size_t>(length, 1));
  }
  return escaped;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    const std::string_view letter = text.substr(0, std::max(1, std::countl_one(first)));
    const bool is_character = first < 0x80 ? first >= ' ' && first != 0x7F : simdjson::validate_utf8(letter);
    result += is_character ? letter : "?";
    text.remove_prefix(is_character ? letter.size() : 1);
  }
  return escape_invisible(std::move(result));
}

}  // namespace dtplan::io
