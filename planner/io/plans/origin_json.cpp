#include "planner/io/plans/plan_json.h"

namespace dtplan::io {
namespace {

Path path_from(const Field& field, const Path& folder) {
  if (field.text().empty()) field.fail("the path is empty; name a file");
  return field.text() == kStandardInput ? Path(kStandardInput)
                                        : (folder.empty() ? "." : folder) / field.text();
}

void read_option(const std::string& flag, const Field& value, const Path& folder, Origin& origin) {
  if (value.json().is_array()) {
    for (const Field& item : value.items()) read_option(flag, item, folder, origin);
  } else if (value.json().is_object()) {
    value.allow_only({"file"});
    origin.options.push_back({flag, path_from(value["file"], folder).string(), true});
  } else if (value.json().is_boolean()) {
    if (value.flag()) origin.options.push_back({flag});
  } else {
    origin.options.push_back({flag, value.json().is_number() ? compact(value.json()) : value.text()});
  }
}

}  // namespace

Origin origin_from_json(const Field& field, const Path& folder) {
  field.allow_only({"graph", "options"});
  Origin origin{path_from(field["graph"], folder)};
  if (const std::optional<Field> options = field.find("options")) {
    for (const auto& [flag, value] : options->members()) {
      if (flag != "comment") read_option(flag, value, folder, origin);
    }
  }
  return origin;
}

Json to_json(const Origin& origin, const Path& folder) {
  Json options = Json::object();
  for (const Origin::Option& option : origin.options) {
    Json value = !option.value ? Json(true) : Json(*option.value);
    if (option.is_file) value = {{"file", relative_to(folder, *option.value)}};
    Json& slot = options[option.flag];
    if (slot.is_null()) {
      slot = std::move(value);
      continue;
    }
    if (!slot.is_array()) slot = Json::array({slot});
    slot.push_back(std::move(value));
  }
  return {{"graph", relative_to(folder, origin.graph)}, {"options", options}};
}

}  // namespace dtplan::io
