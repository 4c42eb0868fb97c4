#include "planner/io/configs/family.h"

#include <algorithm>

#include "planner/base/arithmetic.h"
#include "planner/base/text.h"
#include "planner/io/text/files.h"

namespace dtplan::io {
namespace {

/// The members of `parent[key]` but for a comment; none if it is left out.
std::vector<std::pair<std::string, Field>> section(const Field& parent, std::string_view key) {
  const std::optional<Field> found = parent.find(key);
  std::vector<std::pair<std::string, Field>> members;
  if (found) members = found->members();
  std::erase_if(members, [](const auto& member) { return member.first == "comment"; });
  return members;
}

Families::Entry entry_of(Json json) {
  const Field document(json);
  document.expect_format("dtplan.family/1");
  document.allow_only({"format", "model_type", "architectures", "base", "decoder", "defaults", "spellings",
                       "nullable", "checks", "settings"});
  Families::Entry entry{{}, lowercase(document.text_or("model_type", ""))};
  if (const std::optional<Field> names = document.find("architectures")) entry.architectures = names->texts();
  if (const std::optional<Field> decoder = document.find("decoder")) {
    decoder->allow_only({"key", "model_type"});
    if (document.find("base")) decoder->fail("its model_type takes the place of a \"base\"; keep one");
    entry.decoder_key = (*decoder)["key"].text();
    entry.decoder_type = (*decoder)["model_type"].text();
  }
  entry.document = std::move(json);
  return entry;
}

std::vector<std::string> names_in(const Family& family) {
  std::vector<std::string> names = {"layer"};
  for (const auto& member : Field(family.defaults).members()) names.push_back(member.first);
  for (const auto& setting : family.settings) names.push_back(setting.first);
  return names;
}

void check_name(const Field& place, const std::string& name, const Family& family) {
  if (name == "layer" || family.defaults.contains(name) || family.settings.contains(name)) return;
  const std::string hint = did_you_mean(name, names_in(family));
  place.fail("'{}' is not a setting or a key of this family{}", name,
             hint.empty() ? "; list a key under \"defaults\", with null if it has no default" : hint);
}

/// The root declares the settings, so for it `may_add` is set, and its formulas are taken on trust.
void read_settings(const Field& document, bool may_add, Family& family) {
  const auto formula = [&](const Field& field) {
    if (field.json().is_structured()) field.fail("expected a number, a string, true, false or null");
    Expression expression = field.blame([&] { return Expression::parse(field.json()); });
    for (const std::string& name : may_add ? std::vector<std::string>{} : expression.names())
      check_name(field, name, family);
    return expression;
  };
  for (const auto& group : section(document, "settings")) {
    for (const auto& [member, field] : section(document["settings"], group.first)) {
      const std::string name = fmt::format("{}.{}", group.first, member);
      if (!may_add && !family.settings.contains(name))
        field.fail("there is no such setting{}", did_you_mean(name, names_in(family)));
      family.settings[name] = formula(field);
    }
  }
  for (const auto& [key, field] : section(document, "checks")) {
    check_name(field, key, family);
    field.allow_only({"holds", "reason"});
    family.checks[key] = {formula(field["holds"]), field["reason"].text()};
  }
}

void lay_over(const Json& json, Family& family) {
  const Field document(json);
  for (const auto& [key, field] : section(document, "defaults")) family.defaults[key] = field.json();
  for (const auto& [key, field] : section(document, "spellings")) {
    check_name(field, key, family);
    family.spellings[key] = field.texts();
    if (family.spellings[key].empty()) field.fail("give at least one name");
  }
  if (const std::optional<Field> keys = document.find("nullable")) {
    for (const Field& key : keys->items()) {
      check_name(key, key.text(), family);
      family.nullable.insert(key.text());
    }
  }
  read_settings(document, family.settings.empty(), family);
}

}  // namespace

Families::Families(const std::vector<std::string>& files) {
  for (const std::string_view text : shipped_family_texts())
    entries_.push_back(entry_of(parse_json(std::string(text))));
  shipped_ = count(entries_);
  for (const std::string& file : files) {
    in_file(file, [&] {
      Entry entry = entry_of(parse_json(read_text(file)));
      if (entry.model_type.empty())
        throw InputError("\"model_type\" is missing; give that of the configs that this family reads");
      const Entry* decoder = of_type(entry.decoder_type);
      if (!entry.decoder_key.empty() && decoder == nullptr) {
        Field(entry.document)["decoder"]["model_type"].fail("no family has the type '{}'{}",
                                                            entry.decoder_type,
                                                            did_you_mean(entry.decoder_type, model_types()));
      }
      if (decoder != nullptr) resolve(*decoder, &entry);
      entries_.push_back(std::move(entry));
      if (decoder == nullptr) resolve(entries_.back(), nullptr);
    });
  }
}

const Families::Entry* Families::of_type(const std::string& model_type) const {
  const auto found =
      std::ranges::find(entries_.rbegin(), entries_.rend(), lowercase(model_type), &Entry::model_type);
  return found == entries_.rend() || model_type.empty() ? nullptr : &*found;
}

const Families::Entry* Families::of_architecture(const std::string& architecture) const {
  const auto found = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& entry) {
    return !entry.architectures.empty() && lowercase(entry.architectures[0]) == lowercase(architecture);
  });
  return found == entries_.rend() ? nullptr : &*found;
}

std::vector<std::string> Families::model_types() const {
  std::set<std::string> types;
  for (const Entry& entry : entries_) types.insert(entry.model_type);
  types.erase("");
  return {types.begin(), types.end()};
}

Family Families::root() const {
  Family family;
  lay_over(std::ranges::find(entries_, "", &Entry::model_type)->document, family);
  return family;
}

Family Families::resolve(const Entry& entry, const Entry* outer) const {
  const std::optional<Field> base = Field(entry.document).find("base");
  const Entry* parent = nullptr;
  if (base) {
    // A user's family stands on those before it, so it can extend the one that it replaces.
    const int end = std::max(shipped_, static_cast<int>(&entry - entries_.data()));
    for (int index = 0; index < end; ++index) {
      if (entries_[index].model_type == lowercase(base->text())) parent = &entries_[index];
    }
    if (parent == nullptr && std::ranges::count(model_types(), lowercase(base->text())) > 0)
      base->fail("'{}' is this family or a later one; name one that comes before it", base->text());
    if (parent == nullptr || base->text().empty())
      base->fail("no earlier family has the type '{}'{}", base->text(),
                 did_you_mean(base->text(), model_types()));
    if (!parent->decoder_key.empty())
      base->fail("'{}' only wraps a decoder; use '{}'", base->text(), parent->decoder_type);
  }
  Family family = parent == nullptr ? root() : resolve(*parent, nullptr);
  family.model_type = entry.model_type;
  lay_over(entry.document, family);
  if (outer != nullptr) lay_over(outer->document, family);
  return family;
}

}  // namespace dtplan::io
