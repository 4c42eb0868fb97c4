#include "planner/base/limits.h"
#include "planner/io/graphs/graph_json.h"
#include "planner/ops/custom.h"

namespace dtplan::io {
namespace {

std::optional<OpList> recipe_from(const std::optional<Field>& field) {
  if (!field) return std::nullopt;
  field->allow_only({"ops", "outputs"});
  OpList recipe;
  for (const Field& entry : (*field)["ops"].items()) {
    entry.allow_only({"op", "inputs", "attrs", "outputs"});
    const auto slot_of = [&](const Field& name) {
      recipe.names.push_back(name.text());
      return count(recipe.names) - 1;
    };
    recipe.ops.push_back({entry["op"].text(), arguments_of(entry, slot_of), entry["outputs"].texts()});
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
  op.attributes = attributes_of(entry);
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

void add_rules(const Field& list, CustomRules& rules) {
  for (const Field& entry : list.items()) {
    if (count(rules.sources) >= limits::kCustomOperators)
      entry.fail("there are more than {} custom operators, the limit; keep those in use",
                 limits::kCustomOperators);
    const CustomOperator op = operator_from(entry);
    rules.registry = entry.blame([&] { return with_custom_operator(rules.registry, op); });
    rules.sources.push_back(compact(entry.json()));
  }
}

}  // namespace dtplan::io
