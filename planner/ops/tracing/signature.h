#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "planner/ir/attribute.h"

namespace dtplan {

struct Parameter {
  /// A `tensor` also accepts a number, and a `number` a tensor, such as the result of item().
  enum Type : uint8_t { tensor, number, integer, flag, text };
  std::string name;
  Type type = tensor;
  bool is_list = false;
  bool is_optional = false;
  std::optional<Attribute> default_value;

  bool accepts(const Attribute& value) const;
};

/// The arguments that one or more overloads of an operator take.
struct Signature {
  std::string name;                    ///< With its namespace: "aten.add".
  std::vector<std::string> overloads;  ///< "default", "Tensor", ...
  std::vector<Parameter> parameters;
  std::string parameter_text;

  /// Reads "add.Tensor|Scalar(Tensor self, Tensor other, Scalar alpha=1)". With no overload it is "default",
  /// and with no "namespace::" it is in aten. The types are Tensor, Scalar, float, int, bool, str and
  /// ScalarType, each with [] for a list and ? for one that may be None or left out.
  static Signature parse(std::string_view text);

  const Parameter* find(std::string_view parameter) const;
  /// Why `arguments` do not suit this signature; empty if they do.
  std::string mismatch(const std::vector<Argument>& arguments) const;
};

/// True for arguments such as `device` and `memory_format`, which change neither values nor shapes.
bool is_ignored_argument(std::string_view name);

}  // namespace dtplan
