#include "planner/io/problems/json_stream.h"

#include <bit>
#include <cstring>
#include <set>
#include <utility>

#include "planner/base/limits.h"

namespace dtplan::io {
namespace {

using solver::Wide;

constexpr ptrdiff_t kWindow = 1 << 18;
constexpr ptrdiff_t kLongestNumber = 64;
constexpr int kMaxDigits = 30;  // Leaves room to sum many of them in 128 bits.

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// The value of eight digits at once, if that is what `text` starts with.
bool read_eight_digits(const char* text, uint64_t& value) {
  if constexpr (std::endian::native != std::endian::little) return false;
  constexpr uint64_t kEachByte = 0x0101010101010101;
  uint64_t word = 0;
  std::memcpy(&word, text, sizeof word);
  word ^= kEachByte * '0';
  if (((word | (word + kEachByte * 6)) & kEachByte * 0xf0) != 0) return false;
  word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
  word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
  value = (word * 10000 + (word >> 32)) & 0xffffffff;
  return true;
}

}  // namespace

JsonStream::JsonStream(const Path& path)
    : file_(path), reader_(file_.view()), window_(kWindow + 2 * kLongestNumber, '\0') {
  next_ = end_ = safe_end_ = window_.data();
  refill();
  if (const std::optional<size_t> start = utf8_start({next_, end_})) {
    next_ += *start;
    return;
  }
  has_ended_ = true;
  window_ = read_text(path) + std::string(kLongestNumber, '\0');
  next_ = window_.data();
  end_ = safe_end_ = next_ + window_.size() - kLongestNumber;
}

void JsonStream::refill() {
  if (has_ended_) return;
  const ptrdiff_t kept = end_ - next_;
  window_offset_ += next_ - window_.data();
  std::memmove(window_.data(), next_, kept);
  const size_t got = reader_.read({window_.data() + kept, kWindow});
  next_ = window_.data();
  end_ = next_ + kept + got;
  window_[kept + got] = '\0';
  has_ended_ = got < kWindow;
  safe_end_ = has_ended_ ? end_ : end_ - kLongestNumber;
}

char JsonStream::look() {
  if (next_ >= safe_end_) refill();
  if (*next_ == '\n') line_offset_ = window_offset_ + (next_ - window_.data()) + 1;
  return *next_;
}

void JsonStream::skip_comment() {
  ++next_;
  const char kind = look();
  if (kind != '/' && kind != '*') fail("a stray '/'; remove it");
  ++next_;
  for (char previous = 0, c = look(); next_ != end_; previous = std::exchange(c, look())) {
    ++next_;
    if (c == '\n') ++line_;
    if (kind == '/' ? c == '\n' : previous == '*' && c == '/') return;
  }
}

char JsonStream::skip_blanks() {
  for (char c = look();; c = look()) {
    if (c == '/') {
      skip_comment();
      continue;
    }
    if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
    if (c == '\n') ++line_;
    ++next_;
  }
}

void JsonStream::fail(std::string_view message) const {
  throw InputError("line {}, column {}: {}", line_,
                   window_offset_ + (next_ - window_.data()) - line_offset_ + 1, message);
}

void JsonStream::unexpected(std::string_view wanted) {
  peek();
  if (next_ == end_) fail(fmt::format("expected {}, but the text ends; copy the file again", wanted));
  const auto found = static_cast<unsigned char>(*next_);
  fail(fmt::format(
      "expected {}, not {}", wanted,
      found >= ' ' && found <= '~' ? fmt::format("'{}'", *next_) : fmt::format("byte {}", found)));
}

std::string JsonStream::text() {
  constexpr size_t kMaxKept = 256;  // Only keys are used, and the known ones are far shorter.
  expect('"', "a name in quotes");
  std::string result;
  for (bool is_escaped = false;; ++next_) {
    const char c = look();
    if (next_ == end_) unexpected("a closing quote");
    if (c == '"' && !is_escaped) break;
    is_escaped = c == '\\' && !is_escaped;
    if (result.size() < kMaxKept) result += c;
  }
  ++next_;
  return result;
}

void JsonStream::object(const std::function<void(const std::string&)>& read_member) {
  expect('{', "an object");
  std::set<std::string> seen;
  while (!take('}')) {
    const std::string key = text();
    if (!seen.insert(key).second) fail(fmt::format("\"{}\" is given twice; keep one", key));
    expect(':', "':'");
    read_member(key);
    if (!take(',') && peek() != '}') unexpected("',' or '}'");
  }
}

Wide JsonStream::integer() {
  constexpr int kDigitsIn64Bits = 19;
  peek();
  const char* digit = next_;
  uint64_t value = 0;
  for (uint64_t eight = 0; digit - next_ < 16 && read_eight_digits(digit, eight); digit += 8)
    value = value * 100'000'000 + eight;
  for (; is_digit(*digit) && digit - next_ < kDigitsIn64Bits; ++digit) value = value * 10 + (*digit - '0');
  if (digit == next_ || is_digit(*digit) || *digit == '.' || *digit == 'e' || *digit == 'E')
    return unusual_integer();
  next_ = digit;
  return value;
}

Wide JsonStream::unusual_integer() {
  const char* at = next_;
  const auto digits = [&] {
    const char* first = at;
    while (is_digit(*at) && at - next_ < kLongestNumber - 4) ++at;
    return std::string(first, at);
  };
  const bool is_negative = *at == '-';
  if (is_negative) ++at;
  std::string mantissa = digits();
  if (mantissa.empty()) unexpected("a whole number");
  auto point = static_cast<int>(mantissa.size());
  if (*at == '.') {
    ++at;
    mantissa += digits();
  }
  if (*at == 'e' || *at == 'E') {
    const int sign = *++at == '-' ? -1 : 1;
    if (*at == '-' || *at == '+') ++at;
    const std::string exponent = digits();
    if (exponent.empty()) unexpected("a whole number");
    point += sign * (exponent.size() > 3 ? 1000 : std::stoi(exponent));
  }
  if (point > kMaxDigits || is_digit(*at)) fail("this number has more than 30 digits, the limit");
  point = std::max(point, 0);
  if (mantissa.find_first_not_of('0', point) != std::string::npos)
    fail(fmt::format("{} is not a whole number; use a smaller unit", std::string(next_, at)));
  mantissa.resize(point, '0');
  Wide value = 0;
  for (const char digit : mantissa) value = value * 10 + (digit - '0');
  next_ = at;
  return is_negative ? -value : value;
}

bool JsonStream::take_null() {
  if (peek() != 'n' || std::strncmp(next_, "null", 4) != 0) return false;
  next_ += 4;
  return true;
}

void JsonStream::skip_value(int depth) {
  if (depth > limits::kJsonNesting) fail("it is nested more than 256 deep, the limit");
  const auto is_in_word = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '-' || c == '+' || c == '.';
  };
  if (peek() == '{') return object([&](const std::string&) { skip_value(depth + 1); });
  if (peek() == '[') return array([&] { skip_value(depth + 1); });
  if (peek() == '"') return static_cast<void>(text());
  if (!is_in_word(peek())) unexpected("a value");
  while (is_in_word(look())) ++next_;
}

void JsonStream::expect_end() {
  peek();
  if (next_ != end_) unexpected("the end of the text");
}

}  // namespace dtplan::io
