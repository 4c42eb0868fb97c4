#pragma once

#include "planner/ops/registry.h"

/// The forms of an operator that are derived from its one definition.
namespace dtplan {

/// NAME_: writes the result to `self`.
Definition in_place_form(const DefinitionPtr& base);

/// NAME.out: writes the results to the arguments named `targets`.
Definition out_form(const DefinitionPtr& base, const std::vector<std::string>& targets);

/// backward(NAME): takes NAME's arguments and `grad_outputs`, and gives the gradients of the slots in
/// `of_inputs`. `results` are NAME's own, for a backward body that reads them. `forward_node` lets random
/// draws be repeated.
Definition backward_form(const DefinitionPtr& base);

/// write_back(VIEW): takes VIEW's arguments, and gives the viewed tensor with `update` in place of result
/// `result`.
Definition write_back_form(const DefinitionPtr& base);

/// The arguments that `form`, one of those last two, adds.
bool is_form_argument(std::string_view form, std::string_view name);

}  // namespace dtplan
