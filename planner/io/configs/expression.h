#pragma once

#include <functional>

#include "planner/io/text/json.h"

namespace dtplan::io {

/// The value of an expression. If it is a key's value or a part of one, it knows its place for errors.
struct Term {
  Json computed{};
  std::optional<Field> field{};
  std::string key{};  ///< The config's key that it is; also set if that is left out, and so null.

  const Json& json() const { return field ? field->json() : computed; }
  /// As in Python: false for null, false, 0, and an empty string, list or object.
  bool is_true() const;
};

/// A formula in a subset of Python's syntax, over JSON values. docs/families.md has the grammar.
class Expression {
 public:
  using Lookup = std::function<Term(const std::string& name)>;

  /// A string that starts with '=' is a formula. Any other value stands for itself.
  static Expression parse(const Json& value);

  Term evaluate(const Lookup& lookup) const;
  /// Every name that it may look up.
  std::vector<std::string> names() const;

 private:
  class Parser;
  Term arithmetic(const Term& left, const Term& right) const;

  std::string operator_;  ///< Such as "+", "[" or "if". Empty for a name or a constant.
  std::vector<Expression> operands_;
  std::string name_;
  Json constant_;
};

}  // namespace dtplan::io
