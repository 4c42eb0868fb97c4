#include <algorithm>

#include "planner/base/text.h"
#include "planner/io/graphs/graph_json.h"

namespace dtplan::io {
namespace {

Attribute attribute_from(const Field& field) {
  const Json& value = field.json();
  if (value.is_null()) return {};
  if (value.is_boolean()) return {field.flag()};
  if (value.is_number_integer()) return {field.integer()};
  if (value.is_number()) return {field.real()};
  if (value.is_array()) {
    Attribute::List items;
    for (const Field& item : field.items()) items.push_back(attribute_from(item));
    return {items};
  }
  const std::string& text = field.text();
  if (text == "inf" || text == "-inf" || text == "nan") return {parse_real(text).value()};
  return {text};
}

Attribute operand_from(const Field& field, const std::function<int(const Field&)>& slot_of) {
  if (field.json().is_null()) return {};
  if (field.json().is_number())
    field.fail("a number goes in \"attrs\"; \"inputs\" holds the names of tensors");
  if (!field.json().is_array()) return {Slot{slot_of(field)}};
  Attribute::List items;
  for (const Field& item : field.items()) items.push_back(operand_from(item, slot_of));
  return {items};
}

}  // namespace

std::vector<Argument> attributes_of(const Field& owner) {
  std::vector<Argument> attributes;
  if (const std::optional<Field> attrs = owner.find("attrs")) {
    for (const auto& [name, value] : attrs->members()) {
      if (name != "comment") attributes.push_back({name, attribute_from(value)});
    }
  }
  return attributes;
}

std::vector<Argument> arguments_of(const Field& op, const std::function<int(const Field&)>& slot_of) {
  std::vector<Argument> arguments;
  if (const std::optional<Field> inputs = op.find("inputs")) {
    for (const auto& [name, value] : inputs->members()) {
      if (name != "comment") arguments.push_back({name, operand_from(value, slot_of)});
    }
  }
  for (Argument& attribute : attributes_of(op)) {
    if (std::ranges::count(arguments, attribute.name, &Argument::name) > 0) {
      op["attrs"].fail("\"{}\" is in \"inputs\" too; keep one", attribute.name);
    }
    arguments.push_back(std::move(attribute));
  }
  return arguments;
}

}  // namespace dtplan::io
