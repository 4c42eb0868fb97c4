#pragma once

#include "planner/ops/registry/registry.h"

/// The forms of an operator that are derived from its one definition.
namespace dtplan {

/// NAME_: writes the result to `self`.
Definition in_place_form(const DefinitionPtr& base);

/// NAME.out: writes the results to the arguments named `targets`.
Definition out_form(const DefinitionPtr& base, const std::vector<std::string>& targets);

/// A form that is written around an operator's name, and takes that operator's arguments and some more:
/// - backward(NAME) gives the gradients of the slots in `of_inputs`, from `grad_outputs`. `results` are
///   NAME's own, for a backward body that reads them. `forward_node` lets random draws be repeated.
/// - write_back(VIEW) gives the viewed tensor, with `update` in place of the result with index `result`.
struct WrappingForm {
  std::string_view name;
  OpForm form;
  Signature added;
  Results (*write)(const Definition& base, const Call& call);

  Definition of(const DefinitionPtr& base) const;
};

/// The form that `op` is written in, or null.
const WrappingForm* wrapping_form(std::string_view op);

}  // namespace dtplan
