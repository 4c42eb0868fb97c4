#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "planner/io/text/files.h"
#include "planner/io/text/gzip.h"
#include "planner/solver/iopddl/integer_lists.h"

namespace dtplan::io {

/// Reads JSON of any size, plain or gzipped, through a small window. simdjson needs the whole text and an
/// index of it in memory, which for the largest problems is several GB. Comments and trailing commas are
/// allowed.
class JsonStream {
 public:
  explicit JsonStream(const Path& path);

  /// Calls `read_member` with each key, at its value. A repeated key is an error.
  void object(const std::function<void(const std::string&)>& read_member);
  /// Calls `read_item` at each item.
  template <class ReadItem>
  void array(ReadItem&& read_item) {
    expect('[', "a list");
    while (!take(']')) {
      read_item();
      if (!take(',') && peek() != ']') unexpected("',' or ']'");
    }
  }
  /// Accepts 1024.0 and 1e18.
  solver::Wide integer();
  bool take_null();
  void skip_value(int depth = 0);
  void expect_end();

  /// Throws, with the line and column.
  [[noreturn]] void fail(std::string_view message) const;

 private:
  /// The next character that means something, or 0 at the end.
  char peek() { return (next_ < safe_end_) && *next_ > ' ' && *next_ != '/' ? *next_ : skip_blanks(); }
  bool take(char wanted) {
    if (peek() != wanted) return false;
    ++next_;
    return true;
  }
  void expect(char wanted, std::string_view what) {
    if (!take(wanted)) unexpected(what);
  }
  [[noreturn]] void unexpected(std::string_view wanted);
  char skip_blanks();
  /// The next character, whatever it is, or 0 at the end.
  char look();
  void skip_comment();
  void refill();
  std::string text();
  solver::Wide unusual_integer();

  FileBytes file_;
  GzipReader reader_;
  bool has_ended_ = false;
  std::string window_;
  const char* next_;
  const char* end_;
  const char* safe_end_;  ///< A number that starts before this is wholly in the window.
  int64_t window_offset_ = 0, line_ = 1, line_offset_ = 0;
};

}  // namespace dtplan::io
