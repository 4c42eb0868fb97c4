#include "planner/io/configs/config_keys.h"

#include <algorithm>

#include "planner/base/arithmetic.h"
#include "planner/base/text.h"

namespace dtplan::io {

ConfigKeys::ConfigKeys(Json document, const ModelStep& step, const Family& family)
    : family_(family), file_(std::move(document)) {
  defaults_[fmt::format("the {} family's defaults", family.model_type)] = family.defaults;
  for (const auto& [name, text] : step.overrides) {
    const std::string key = key_of(name);
    overrides_.erase(key);
    for (const std::string& spelling : spellings_of(key)) overrides_.erase(spelling);
    const Json value = Json::parse(text, nullptr, false);
    overrides_[name] = value.is_discarded() ? Json(text) : value;
  }
}

std::vector<std::string> ConfigKeys::spellings_of(const std::string& key) const {
  const auto found = family_.spellings.find(key);
  return found == family_.spellings.end() ? std::vector{key} : found->second;
}

std::string ConfigKeys::key_of(const std::string& name) const {
  for (const auto& [key, names] : family_.spellings) {
    if (std::ranges::count(names, name) > 0) return key;
  }
  return name;
}

bool ConfigKeys::is_overridden(const std::string& key) const {
  return std::ranges::any_of(Field(overrides_).members(),
                             [&](const auto& member) { return key_of(member.first) == key; });
}

std::optional<Field> ConfigKeys::given(const std::string& key) {
  asked_.insert(key);
  for (const auto& [name, value] : Field(overrides_).members()) {
    if (key_of(name) == key) return value.json().is_null() ? std::nullopt : std::optional(value);
  }
  std::optional<Field> first;
  for (const std::string& name : spellings_of(key)) {
    const std::optional<Field> found = in_file(name);
    if (first && found && found->json().is_number() && found->json() != first->json())
      found->fail("{} is the same key, and says {}; keep one", first->path(), compact(first->json()));
    if (!first) first = found;
  }
  return first;
}

std::optional<Field> ConfigKeys::find(const std::string& key) {
  const std::optional<Field> otherwise = Field(defaults_).members()[0].second.find(key);
  if (const std::optional<Field> found = given(key)) {
    if (otherwise && otherwise->json().is_boolean()) found->flag();  // A formula would take "no" for true.
    return found;
  }
  if (!family_.nullable.contains(key)) return otherwise;
  const bool is_null =
      is_overridden(key) ||
      std::ranges::any_of(spellings_of(key), [&](const std::string& name) { return file_.contains(name); });
  return is_null ? std::nullopt : otherwise;
}

void ConfigKeys::fail_as_missing(const std::string& key) const {
  throw InputError("\"{}\" is missing; add it", join(spellings_of(key), "\" or \""));
}

std::vector<std::pair<std::string, Field>> ConfigKeys::unknown() const {
  std::vector<std::pair<std::string, Field>> members = Field(file_).members();
  std::erase_if(members, [&](const auto& member) {
    const std::string key = key_of(member.first);
    const bool is_read =
        family_.defaults.contains(key) && std::ranges::count(spellings_of(key), member.first) > 0;
    return is_read || is_overridden(key);
  });
  return members;
}

void ConfigKeys::check_overrides_were_read() const {
  for (const auto& [name, value] : Field(overrides_).members()) {
    if (asked_.contains(key_of(name)) || (file_.contains(name) && value.json().is_null())) continue;
    throw InputError("this model has no use for \"{}\", so setting it would change nothing{}", name,
                     did_you_mean(name, {asked_.begin(), asked_.end()}));
  }
}

Term Settings::evaluate(const Expression& expression) {
  // The shipped families go 2 deep. A formula may name dozens of settings, so work grows fast with depth.
  constexpr int kDeepest = 4;
  return expression.evaluate([&](const std::string& name) -> Term {
    if (name == "layer") return {layer_.value_or(0)};
    if (!keys_.family().settings.contains(name)) return {{}, keys_.find(name), name};
    if (++depth_ > kDeepest) {
      throw InputError("the {} family's {} depends on itself, or on a chain of over {} settings",
                       keys_.family().model_type, name, kDeepest);
    }
    Term term = evaluate(name);
    --depth_;
    return term;
  });
}

std::optional<Field> Settings::find(const std::string& name) {
  Term term = evaluate(name);
  if (term.json().is_null()) return std::nullopt;
  if (term.field) return term.field;
  const std::string label = fmt::format("the {} family's {}", keys_.family().model_type, name);
  Json& holder = computed_[name];
  holder[label] = std::move(term.computed);
  return Field(holder)[label];
}

Field Settings::operator[](const std::string& name) {
  if (const std::optional<Field> found = find(name)) return *found;
  if (const std::string key = evaluate(name).key; !key.empty()) keys_.fail_as_missing(key);
  throw InputError("the {} family's {} is null, but this model needs it", keys_.family().model_type, name);
}

int64_t Settings::size_of_layer(const Field& field) const {
  constexpr int64_t kLargest = int64_t{1} << 28;  // Keeps a product of two sizes from overflowing.
  Field own = field;
  if (layer_ && field.json().is_array()) {
    const std::vector<Field> sizes = field.items();
    if (*layer_ >= count(sizes)) field.fail("it lists {} layers, but the model has more", sizes.size());
    own = sizes[*layer_];
  }
  const int64_t size = own.integer();
  if (size < 1 || size > kLargest) own.fail("{} is not a size; give one from 1 to {}", size, kLargest);
  return size;
}

int64_t Settings::optional_size(const std::string& name) {
  const std::optional<Field> found = find(name);
  return !found || found->json() == 0 ? 0 : size_of_layer(*found);
}

bool Settings::flag(const std::string& name) {
  const std::optional<Field> found = find(name);
  return found && found->flag();
}

double Settings::positive_in(const Field& field) {
  if (field.real() <= 0) field.fail("expected a number above 0, not {}", field.real());
  return field.real();
}

double Settings::optional_positive(const std::string& name) {
  const std::optional<Field> found = find(name);
  return !found || found->real() == 0 ? 0 : positive_in(*found);
}

double Settings::rate(const std::string& name) {
  const Field field = (*this)[name];
  if (field.real() < 0 || field.real() >= 1)
    field.fail("{} is not a rate; give one from 0 to below 1", field.real());
  return field.real();
}

int Settings::choice(const std::string& name, const std::vector<std::string>& options) {
  const Field field = (*this)[name];
  const auto found = std::ranges::find(options, lowercase(field.text()));
  if (found == options.end())
    field.fail("'{}' is not built; use one of {}", field.text(), join(options, ", "));
  return static_cast<int>(found - options.begin());
}

}  // namespace dtplan::io
