#pragma once

#include <string>
#include <string_view>
#include <vector>

/// How PyTorch names an operator's forms, and the operators that break the pattern.
/// A `base` is a name with its namespace and without an overload, such as "aten.add".
namespace dtplan {

/// "aten.mm" for "aten::mm" and "torch.ops.aten.mm". It adds a namespace only to dtplan's own short names.
std::string dotted_name(std::string_view written);

/// "aten.add" for "aten.add_", "aten.__and__" for "aten.__iand__", and "" for what is not an in-place name.
std::string without_in_place(std::string base);

/// The operators that an in-place or out= form of `base` may be derived from, in the order to try them.
std::vector<std::string> source_names(const std::string& base);

/// The arguments that an out= overload writes, in the order of its results.
std::vector<std::string> out_arguments(const std::string& base, const std::string& overload);

/// Whether the name, in any spelling, is that of a _foreach_ or fused optimizer op.
bool is_list_form(std::string_view written);

/// "aten.add_" for "aten._foreach_add_"; any other name is returned as it is.
std::string element_operator(const std::string& base);

/// PyTorch's names for in-place, out= and list forms, without "aten.". Others of those kinds resolve as well.
const std::vector<std::string>& known_form_names();

/// Whether the operator of this full name is an assertion or a note to PyTorch, which returns nothing and
/// changes no tensor's values.
bool only_checks(std::string_view op);

}  // namespace dtplan
