#include "planner/ops/list_forms.h"

#include <algorithm>
#include <map>

namespace dtplan {
namespace {

constexpr std::string_view kForeach = "aten._foreach_";

/// Renames the list op's arguments to the element op's: each that the latter lacks is its next unfilled one.
void rename_arguments(std::vector<Argument>& arguments, const Signature& signature) {
  for (const bool is_weight : {false, true}) {  // lerp's `weights` come after its `tensors1`, in any file.
    for (Argument& argument : arguments) {
      if (signature.find(argument.name) != nullptr || is_ignored_argument(argument.name) ||
          (argument.name == "weights") != is_weight)
        continue;
      const bool is_alias = argument.name.starts_with("scalar") || argument.name == "other" ||
                            argument.name == "tensors1" || is_weight;
      const auto unfilled = std::ranges::find_if(signature.parameters, [&](const Parameter& parameter) {
        return std::ranges::count(arguments, parameter.name, &Argument::name) == 0;
      });
      if (is_alias && unfilled != signature.parameters.end()) argument.name = unfilled->name;
    }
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

std::string element_operator(const std::string& base) {
  static const std::map<std::string, std::string> renamed = {{"norm", "linalg_vector_norm"},
                                                             {"powsum", "linalg__powsum"}};
  if (!base.starts_with(kForeach)) return base;
  const std::string name = base.substr(kForeach.size());
  return "aten." + (renamed.contains(name) ? renamed.at(name) : name);
}

bool add_list_op(GraphBuilder& builder, const NodeSpec& spec) {
  if (spec.op.find("_foreach_") == std::string::npos && spec.op.find("_fused_adam") == std::string::npos)
    return false;
  const Registry& registry = builder.registry();
  const std::string base = element_operator(registry.parse_name(spec.op).base);
  const auto list = std::ranges::find_if(spec.arguments, [](const Argument& argument) {
    return argument.value.as<Attribute::List>() != nullptr && argument.value.holds_tensor();
  });
  const std::vector<DefinitionPtr> definitions = registry.definitions_behind(base);
  if (list == spec.arguments.end() || definitions.empty()) return false;

  const int length = count(*list->value.as<Attribute::List>());
  // The results are one list after another. The found-inf flag is shared, and each element writes it in turn.
  const int shared = base.starts_with("aten._amp_") ? 1 : 0;
  const int lists = spec.results.empty() ? 0 : (count(spec.results) - shared) / length;
  require(spec.results.empty() || lists * length + shared == count(spec.results),
          "{} results are named for lists of {}", spec.results.size(), length);
  for (int index = 0; index < length; ++index) {
    NodeSpec element{base, {}, {}, spec.module};
    for (const Argument& argument : spec.arguments)
      element.arguments.push_back({argument.name, element_of(builder, argument, index, length)});
    rename_arguments(element.arguments, definitions.front()->signature);
    for (int result = 0; result < lists; ++result)
      element.results.push_back(spec.results[result * length + index]);
    if (shared > 0 && lists > 0 && index + 1 == length) element.results.push_back(spec.results.back());
    builder.add_node(element);
  }
  return true;
}

}  // namespace dtplan
