#include "planner/ops/list_forms.h"

#include <algorithm>
#include <array>

#include "planner/ops/registry/operator_names.h"

namespace dtplan {
namespace {

/// What list ops call arguments that their element ops name otherwise, in the order of the parameters.
constexpr std::array<std::string_view, 5> kListArguments = {"tensors1", "other", "scalar", "scalars",
                                                            "weights"};

/// Renames the list op's arguments to the element op's: each that the latter lacks is its next unfilled one.
void rename_arguments(std::vector<Argument>& arguments, const Signature& signature) {
  for (const std::string_view name : kListArguments) {
    const auto argument = std::ranges::find(arguments, name, &Argument::name);
    if (argument == arguments.end() || signature.find(name) != nullptr) continue;
    const auto unfilled = std::ranges::find_if(signature.parameters, [&](const Parameter& parameter) {
      return std::ranges::count(arguments, parameter.name, &Argument::name) == 0;
    });
    if (unfilled != signature.parameters.end()) argument->name = unfilled->name;
  }
}

Attribute element_of(GraphBuilder& builder, const Argument& argument, int index, int length) {
  if (const auto* items = argument.value.as<Attribute::List>()) {
    require(items->empty() || count(*items) == length, "list '{}' has {} entries, not {}", argument.name,
            items->size(), length);
    return items->empty() ? Attribute{} : (*items)[index];
  }
  if (argument.name != "scalars" || argument.value.as<Slot>() == nullptr) return argument.value;
  const std::string name = builder.fresh_name("scalar");
  builder.add_node({"aten.select.int",
                    {{"self", argument.value}, {"dim", {int64_t{0}}}, {"index", {int64_t{index}}}},
                    {{name}}});
  return {Slot{builder.graph().find(name)}};
}

}  // namespace

bool add_list_op(GraphBuilder& builder, const NodeSpec& spec) {
  if (!is_list_form(spec.op)) return false;
  const Registry& registry = builder.registry();
  const std::string base = element_operator(registry.parse_name(spec.op).base);
  const auto list = std::ranges::find_if(spec.arguments, [](const Argument& argument) {
    return argument.value.as<Attribute::List>() != nullptr && argument.value.holds_tensor();
  });
  const std::vector<DefinitionPtr> definitions = registry.definitions_behind(base);
  if (list == spec.arguments.end() || definitions.empty()) return false;

  const int length = count(*list->value.as<Attribute::List>());
  // The results are one list after another, and then those that the elements share.
  const int shared = definitions.front()->shared_results;
  const int lists = spec.results.empty() ? 0 : (count(spec.results) - shared) / length;
  require(spec.results.empty() || lists * length + shared == count(spec.results),
          "{} results are named for lists of {}", spec.results.size(), length);
  for (int index = 0; index < length; ++index) {
    NodeSpec element{base, {}, {}, spec.module};
    element.autograd = spec.autograd;
    for (const Argument& argument : spec.arguments)
      element.arguments.push_back({argument.name, element_of(builder, argument, index, length)});
    rename_arguments(element.arguments, definitions.front()->signature);
    for (int result = 0; result < lists; ++result)
      element.results.push_back(spec.results[result * length + index]);
    if (lists > 0 && index + 1 == length)
      element.results.insert(element.results.end(), spec.results.end() - shared, spec.results.end());
    builder.add_node(element);
  }
  return true;
}

}  // namespace dtplan
