#pragma once

#include <nlohmann/json.hpp>

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "planner/base/error.h"

namespace dtplan::io {

using Json = nlohmann::ordered_json;

/// Allows what make_strict() does. A syntax error gives its line and column; a repeated key is an error.
Json parse_json(std::string text);

/// An empty object with room for a few keys. Growing one copies its members whole, since their keys are
/// const.
Json new_object();

/// On one line. Text that is not UTF-8 is replaced, not refused.
std::string compact(const Json& value);

/// A value in a document that knows its own path, so that every complaint can say where.
class Field {
 public:
  /// `document` must outlive this and every field taken from it.
  explicit Field(const Json& document) : value_(&document), root_(&document) {}

  const Json& json() const { return *value_; }
  std::string path() const;

  /// Throws unless this is an object with no keys but these and the notes "$schema" and "comment".
  void allow_only(std::initializer_list<std::string_view> keys) const;
  /// Throws unless the "format" is left out or is `format`.
  void expect_format(std::string_view format) const;
  Field operator[](std::string_view key) const;
  /// Nothing if the key is left out or null.
  std::optional<Field> find(std::string_view key) const;
  std::vector<Field> items() const;
  std::vector<std::pair<std::string, Field>> members() const;

  const std::string& text() const;
  std::string text_or(std::string_view key, const std::string& otherwise) const;
  /// Accepts 1024.0.
  int64_t integer() const;
  double real() const;
  bool flag() const;
  bool flag_or(std::string_view key, bool otherwise) const {
    return find(key) ? (*this)[key].flag() : otherwise;
  }
  std::vector<int64_t> integers() const;
  std::vector<std::string> texts() const;

  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) const {
    throw InputError("{}: {}", path(), fmt::format(format, std::forward<Args>(args)...));
  }
  /// Runs `work`, and blames this field for any error.
  template <class Work>
  decltype(auto) blame(Work&& work) const {
    return at_place([this] { return path(); }, std::forward<Work>(work));
  }

 private:
  Field(const Json& value, const Json& root) : value_(&value), root_(&root) {}
  void expect(bool holds, std::string_view wanted) const;

  const Json* value_;
  const Json* root_;
};

/// Builds an object that has one key, or one item of a long list, on each line, so that it diffs well.
class LineWriter {
 public:
  explicit LineWriter(int depth = 0) : indent_(2 * static_cast<size_t>(depth + 1), ' ') {}

  void add(std::string_view key, const Json& value) { add_text(key, compact(value)); }
  void add_text(std::string_view key, std::string_view json_text);
  /// `item(i)` is called on several threads.
  void add_list(std::string_view key, int items, int threads, const std::function<Json(int)>& item);
  std::string finish();

 private:
  std::string indent_;
  std::string text_;
};

}  // namespace dtplan::io
