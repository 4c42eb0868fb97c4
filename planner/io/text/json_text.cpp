#include "planner/io/text/json_text.h"

#include <algorithm>
#include <vector>

#include "planner/base/error.h"
#include "planner/base/limits.h"

namespace dtplan::io {
namespace {

struct ListLimit {
  int64_t items;
  const char* noun;
};

ListLimit limit_for(std::string_view key) {
  if (key == "ops" || key == "nodes") return {limits::kOps, "ops"};
  if (key == "shape") return {limits::kTensorRank, "dims"};
  if (key == "axes") return {limits::kMeshRank, "axes"};
  return {limits::kJsonListItems, "items"};
}

[[noreturn]] void fail_as_too_many(int64_t values) {
  throw InputError("it holds more than {} JSON values, the limit{}", values,
                   values < limits::kJsonValues
                       ? " for a compressed file of its size; check how it was made, or unpack it first"
                       : "; check how the file was made");
}

class Scanner {
 public:
  explicit Scanner(std::string& text) : text_(text) {}

  void run() {
    size_t comma = std::string::npos;
    for (; at_ < text_.size(); ++at_) {
      const char letter = text_[at_];
      if (letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t' ||
          (letter == '/' && blank_comment()))
        continue;
      if (letter == '"') {
        skip_string();
      } else if (letter == '[' || letter == '{') {
        open(letter == '[' && previous_ == ':' ? last_string_ : "");
      } else if (letter == ']' || letter == '}') {
        if (comma != std::string::npos) text_[comma] = ' ';
        if (!open_.empty()) open_.pop_back();
      } else if (letter == ',') {
        count_item();
      } else if (letter == 'I' || letter == 'N') {
        quote_non_finite();
      }
      // A comma that follows no item is not a trailing one.
      comma = letter == ',' && previous_ != '[' && previous_ != '{' ? at_ : std::string::npos;
      previous_ = letter;
    }
    if (!nans_.empty()) quote_nans();
  }

 private:
  struct Container {
    size_t start;
    std::string_view key;
    int64_t commas = 0;
  };

  size_t line_of(size_t position) const {
    return 1 + std::ranges::count(std::string_view(text_).substr(0, position), '\n');
  }

  bool blank_comment() {
    const bool is_block = text_[at_ + 1] == '*';
    if (!is_block && text_[at_ + 1] != '/') return false;
    const size_t close = is_block ? text_.find("*/", at_ + 2) : text_.find_first_of("\r\n", at_);
    if (is_block && close == std::string::npos)
      throw InputError("line {}: this comment never ends; close it with */", line_of(at_));
    const size_t end = is_block ? close + 2 : std::min(close, text_.size());
    std::replace_if(
        &text_[at_], &text_[end], [](char inside) { return inside != '\n'; }, ' ');
    at_ = end - 1;
    return true;
  }

  void skip_string() {
    const size_t start = at_ + 1;
    const char* const letters = text_.data();
    size_t end = start;
    for (const size_t size = text_.size(); end < size && letters[end] != '"'; ++end)
      end += letters[end] == '\\' ? 1 : 0;
    last_string_ = std::string_view(text_).substr(start, end - start);
    at_ = end;
  }

  void open(std::string_view key) {
    if (open_.size() >= limits::kJsonNesting) {
      throw InputError(
          "line {}: the JSON nests deeper than {} levels, the limit; look for a bracket that is not closed",
          line_of(at_), limits::kJsonNesting);
    }
    open_.push_back({at_, key});
    count_value();
  }

  void count_value() {
    if (++values_ > limits::kJsonValues) fail_as_too_many(limits::kJsonValues);
  }

  void count_item() {
    count_value();
    // A list that is only a little too long gets a better message from its reader.
    constexpr int kLeftToReaders = 1024;
    if (open_.empty() || ++open_.back().commas < kLeftToReaders) return;
    const Container& list = open_.back();
    if (const auto [max_items, noun] = limit_for(list.key); list.commas >= max_items) {
      throw InputError("line {}: this list has more than {} {}, the limit; check how the file was made",
                       line_of(list.start), max_items, noun);
    }
  }

  void quote_non_finite() {
    if (text_.compare(at_, 3, "NaN") == 0) nans_.push_back(at_);
    if (text_.compare(at_, 8, "Infinity") != 0) return;
    const bool is_negative = at_ > 0 && text_[at_ - 1] == '-';
    const std::string_view quoted = is_negative ? R"("-inf"   )" : R"("inf"   )";
    std::ranges::copy(quoted, &text_[is_negative ? at_ - 1 : at_]);
    at_ += 7;
  }

  /// Unlike Infinity, NaN is longer once it is quoted, so it cannot be replaced in place.
  void quote_nans() {
    std::string longer;
    size_t copied = 0;
    for (const size_t start : nans_) {
      if (start < copied) continue;
      longer.append(text_, copied, start - copied).append(R"("nan")");
      copied = start + 3;
    }
    text_ = std::move(longer.append(text_, copied));
  }

  std::string& text_;
  size_t at_ = 0;
  int64_t values_ = 0;
  char previous_ = '\0';
  std::string_view last_string_;
  std::vector<Container> open_;
  std::vector<size_t> nans_;
};

}  // namespace

void make_strict(std::string& text) { Scanner(text).run(); }

PackedJsonMeter::PackedJsonMeter(size_t packed_bytes)
    : max_values_(std::min(
          limits::kJsonValues,
          limits::kJsonValuesOnTrust + limits::kJsonValuesPerByte * static_cast<int64_t>(packed_bytes))) {}

void PackedJsonMeter::add(std::string_view piece) {
  // Every value but the outermost follows a comma or an opening bracket.
  values_ += std::ranges::count_if(
      piece, [](char letter) { return letter == ',' || letter == '[' || letter == '{'; });
  if (values_ > max_values_) fail_as_too_many(max_values_);
}

const char* other_format_of(std::string_view text) {
  if (text.starts_with("version https://git-lfs"))
    return "it is only a Git LFS pointer; fetch the file with 'git lfs pull'";
  if (text.starts_with('\x80'))
    return "it is a pickle, which dtplan never reads; write it with torch.export.save";
  if (text.starts_with("<<<<<<<")) return "it has a merge conflict; resolve that, or take one side";
  if (text.starts_with('<')) return "it is a web page or XML, not JSON; download the raw file";
  if (text.substr(0, 64).find('\0') != std::string_view::npos)
    return "it is binary, not JSON; check that it is the right file";
  return nullptr;
}

}  // namespace dtplan::io
