#include "planner/io/text/json.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "planner/base/parallel.h"
#include "planner/base/text.h"
#include "planner/io/text/escapes.h"
#include "planner/io/text/json_text.h"

namespace dtplan::io {
namespace {

/// Finds `target` under `value`, and leaves the way to it in `path`. Only errors pay for this.
bool find_path(const Json& value, const Json* target, std::string& path) {
  if (&value == target) return true;
  if (!value.is_structured()) return false;
  const size_t length = path.size();
  size_t index = 0;
  for (auto child = value.begin(); child != value.end(); ++child, ++index) {
    path += value.is_array() ? fmt::format("[{}]", index) : (length == 0 ? "" : ".") + child.key();
    if (find_path(*child, target, path)) return true;
    path.resize(length);
  }
  return false;
}

/// The library's own builder keeps the last of two equal keys without a word.
class DocumentBuilder : public nlohmann::json_sax<Json> {
 public:
  explicit DocumentBuilder(Json& document) : document_(document), next_(&document) {}

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(number_integer_t value) override { return put(value); }
  bool number_unsigned(number_unsigned_t value) override { return put(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return put(value); }
  bool string(string_t& value) override { return put(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*elements*/) override { return open(Json::object()); }
  bool start_array(size_t /*elements*/) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    Json& object = *open_.back();
    if (has_already(object, name)) {
      std::string path;
      find_path(document_, &object, path);
      throw InputError("{}: key \"{}\" is given twice; keep one", path.empty() ? "top level" : path, name);
    }
    auto& members = object.get_ref<Json::object_t&>();
    constexpr size_t kFirstKeys = 4;  // Most objects of a graph have no more.
    // The library would copy each member whole as the object grows, since their keys are const.
    if (members.size() == members.capacity()) {
      Json::object_t grown;
      grown.reserve(std::max(kFirstKeys, 2 * members.size()));
      for (auto& [own, value] : members) grown.emplace_back(own, std::move(value));
      members.swap(grown);
    }
    next_ = &members.emplace_back(name, nullptr).second;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    std::string_view message = error.what();
    message.remove_prefix(std::min(message.size(), message.find("] ") + 2));
    const char* remedy = "mend it there";
    if (message.find("UTF-8") != std::string_view::npos) remedy = "save the file as UTF-8";
    if (message.find("unexpected end of input") != std::string_view::npos)
      remedy = "the file may be cut short";
    constexpr size_t kLongest = 300;
    throw InputError("not valid JSON: {}; {}",
                     message.substr(0, std::min(kLongest, message.find("; last read"))), remedy);
  }

 private:
  /// ordered_json finds a key by linear search, which makes building a large object quadratic.
  bool has_already(const Json& object, const std::string& name) {
    constexpr size_t kFewKeys = 32;  // Below this a linear search is cheaper than building a hash set.
    if (object.size() < kFewKeys) return object.contains(name);
    many_keys_.resize(open_.size());
    std::unordered_set<std::string>& keys = many_keys_.back();
    if (object.size() == kFewKeys) {
      keys = {};
      for (const auto& member : object.get_ref<const Json::object_t&>()) keys.insert(member.first);
    }
    return !keys.insert(name).second;
  }

  bool put(Json value) {
    if (!open_.empty() && open_.back()->is_array()) next_ = &open_.back()->emplace_back();
    *next_ = std::move(value);
    return true;
  }
  bool open(Json empty) {
    put(std::move(empty));
    open_.push_back(next_);
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }

  Json& document_;
  Json* next_;
  std::vector<Json*> open_;
  std::vector<std::unordered_set<std::string>> many_keys_;  ///< By depth.
};

}  // namespace

Json parse_json(std::string text) {
  if (trim(text).empty()) throw InputError("the file is empty; check how it was made");
  if (const char* complaint = other_format_of(text)) throw InputError("{}", complaint);
  make_strict(text);
  Json document;
  DocumentBuilder builder(document);
  Json::sax_parse(text, &builder);
  return document;
}

Json new_object() {
  constexpr size_t kUsualKeys = 8;
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(kUsualKeys);
  return object;
}

std::string compact(const Json& value) {
  return escape_invisible(value.dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string Field::path() const {
  std::string path;
  find_path(*root_, value_, path);
  return path.empty() ? "top level" : path;
}

void Field::expect(bool holds, std::string_view wanted) const {
  constexpr size_t kLongestQuote = 60;
  if (!holds)
    fail("expected {}, not {}", wanted,
         value_->is_structured() ? std::string("an ") + value_->type_name()
                                 : compact(*value_).substr(0, kLongestQuote));
}

void Field::allow_only(std::initializer_list<std::string_view> keys) const {
  expect(value_->is_object(), "an object");
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    if (std::ranges::find(keys, key) != keys.end() || key == "$schema" || key == "comment") continue;
    const std::vector<std::string> known(keys.begin(), keys.end());
    const std::string hint = did_you_mean(lowercase(key), known);
    fail("unknown key \"{}\"{}", key, hint.empty() ? "; the keys here are " + join(known, ", ") : hint);
  }
}

void Field::expect_format(std::string_view format) const {
  if (const std::optional<Field> given = find("format"); given && given->text() != format) {
    given->fail("this is '{}', where '{}' is needed; check the file, or use a newer dtplan", given->text(),
                format);
  }
}

std::optional<Field> Field::find(std::string_view key) const {
  expect(value_->is_object(), "an object");
  for (const auto& [name, value] : value_->get_ref<const Json::object_t&>()) {
    if (name == key && !value.is_null()) return Field(value, *root_);
  }
  return std::nullopt;
}

Field Field::operator[](std::string_view key) const {
  const std::optional<Field> found = find(key);
  if (!found) fail("\"{}\" is missing; add it", key);
  return *found;
}

std::vector<Field> Field::items() const {
  expect(value_->is_array(), "a list");
  std::vector<Field> fields;
  for (const Json& item : *value_) fields.push_back({item, *root_});
  return fields;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  expect(value_->is_object(), "an object");
  std::vector<std::pair<std::string, Field>> fields;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>())
    fields.emplace_back(key, Field(value, *root_));
  return fields;
}

const std::string& Field::text() const {
  expect(value_->is_string(), "a string");
  return value_->get_ref<const std::string&>();
}

std::string Field::text_or(std::string_view key, const std::string& otherwise) const {
  const std::optional<Field> found = find(key);
  return found ? found->text() : otherwise;
}

int64_t Field::integer() const {
  if (value_->is_number_float()) {
    expect(std::abs(real()) < 9e15 && real() == std::floor(real()), "a whole number below 9e15");
  } else {
    expect(value_->is_number_integer(), "a whole number");
    expect(!value_->is_number_unsigned() || value_->get<uint64_t>() >> 63 == 0, "a number below 2^63");
  }
  return value_->get<int64_t>();
}

double Field::real() const {
  expect(value_->is_number(), "a number");
  return value_->get<double>();
}

bool Field::flag() const {
  expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

std::vector<int64_t> Field::integers() const {
  std::vector<int64_t> values;
  for (const Field& item : items()) values.push_back(item.integer());
  return values;
}

std::vector<std::string> Field::texts() const {
  std::vector<std::string> values;
  for (const Field& item : items()) values.push_back(item.text());
  return values;
}

void LineWriter::add_text(std::string_view key, std::string_view json_text) {
  text_.append(text_.empty() ? "{\n" : ",\n")
      .append(indent_)
      .append("\"")
      .append(key)
      .append("\": ")
      .append(json_text);
}

void LineWriter::add_list(std::string_view key, int items, int threads,
                          const std::function<Json(int)>& item) {
  constexpr int kBatch = 256;  // Items a task: enough to hide the cost of handing it to a thread.
  std::vector<std::string> batches((items + kBatch - 1) / kBatch);
  parallel_for(static_cast<int>(batches.size()), threads, [&](int batch) {
    for (int index = batch * kBatch; index < std::min(items, (batch + 1) * kBatch); ++index) {
      batches[batch].append(index == 0 ? "\n  " : ",\n  ").append(indent_).append(compact(item(index)));
    }
  });
  add_text(key, "[");
  for (const std::string& batch : batches) text_ += batch;
  text_ += items == 0 ? "]" : "\n" + indent_ + "]";
}

std::string LineWriter::finish() { return std::move(text_) + "\n" + indent_.substr(2) + "}"; }

}  // namespace dtplan::io
