#include "planner/io/rules_json.h"

#include "planner/base/text.h"
#include "planner/ops/custom.h"

namespace dtplan::io {
namespace {

Attribute operand_from(const Field& field, std::vector<std::string>& names) {
  if (field.json().is_null()) return {};
  if (!field.json().is_array()) {
    names.push_back(field.text());
    return {Slot{count(names) - 1}};
  }
  Attribute::List items;
  for (const Field& item : field.items()) items.push_back(operand_from(item, names));
  return {items};
}

std::vector<Argument> attributes_in(const Field& owner) {
  std::vector<Argument> attributes;
  if (const std::optional<Field> attrs = owner.find("attrs")) {
    for (const auto& [name, value] : attrs->members()) attributes.push_back({name, attribute_from(value)});
  }
  return attributes;
}

std::optional<Recipe> recipe_from(const std::optional<Field>& field) {
  if (!field) return std::nullopt;
  field->allow_only({"ops", "outputs"});
  Recipe recipe;
  for (const Field& entry : (*field)["ops"].items()) {
    entry.allow_only({"op", "inputs", "attrs", "outputs"});
    Recipe::Op op{entry["op"].text(), attributes_in(entry), entry["outputs"].texts()};
    if (const std::optional<Field> inputs = entry.find("inputs")) {
      for (const auto& [name, value] : inputs->members())
        op.arguments.push_back({name, operand_from(value, recipe.names)});
    }
    recipe.ops.push_back(std::move(op));
  }
  for (const Field& name : (*field)["outputs"].items())
    recipe.results.push_back(name.json().is_null() ? "" : name.text());
  return recipe;
}

CustomOperator operator_from(const Field& entry) {
  entry.allow_only({"name", "inputs", "attrs", "rule", "whole", "reduce", "linear", "flops", "forward",
                    "backward", "example"});
  CustomOperator op;
  op.name = entry["name"].text();
  if (entry.find("inputs")) op.inputs = entry["inputs"].texts();
  op.attributes = attributes_in(entry);
  op.rule = entry.text_or("rule", "");
  std::erase(op.rule, ' ');
  op.whole = entry.text_or("whole", "");
  const std::optional<Reduction> reduction = parse_reduction(entry.text_or("reduce", "sum"));
  if (!reduction) entry["reduce"].fail("use sum, avg, max, min, product or normN");
  op.reduction = *reduction;
  if (const std::optional<Field> sets = entry.find("linear")) {
    for (const Field& set : sets->items())
      op.linear.push_back(set.json().is_array() ? set.texts() : std::vector{set.text()});
  }
  if (entry.find("flops")) op.flops = entry["flops"].real();
  if (op.flops < 0) entry["flops"].fail("it cannot be negative");
  if (op.rule.empty() &&
      (entry.find("whole") || entry.find("reduce") || entry.find("linear") || entry.find("flops"))) {
    entry.fail(R"("whole", "reduce", "linear" and "flops" describe a "rule"; add one, or leave them out)");
  }
  op.forward = recipe_from(entry.find("forward"));
  op.backward = recipe_from(entry.find("backward"));
  if (const std::optional<Field> shapes = entry.find("example")) {
    for (const Field& shape : shapes->items()) op.example.push_back(shape.integers());
  }
  return op;
}

}  // namespace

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

void add_rules(const Field& list, CustomRules& rules) {
  for (const Field& entry : list.items()) {
    const CustomOperator op = operator_from(entry);
    rules.registry = entry.blame([&] { return with_custom_operator(rules.registry, op); });
    rules.sources.push_back(compact(entry.json()));
  }
}

}  // namespace dtplan::io
