#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "planner/ops/tracing/shaping.h"
#include "planner/ops/tracing/signature.h"

namespace dtplan {

/// The arguments of one use of an operator, by name, with the signature's defaults filled in.
class Call {
 public:
  /// `arguments` must suit `signature`.
  Call(const Signature& signature, const std::vector<Argument>& arguments, std::vector<Value> inputs)
      : signature_(signature), arguments_(arguments), inputs_(std::move(inputs)) {}

  const Signature& signature() const { return signature_; }
  const std::vector<Argument>& arguments() const { return arguments_; }
  const std::vector<Value>& inputs() const { return inputs_; }
  Value input(int64_t slot) const;
  /// The same call as a narrower signature sees it.
  Call as(const Signature& signature) const { return {signature, arguments_, inputs_}; }
  const Attribute& attribute(std::string_view name) const;

  /// False if the argument is None, or the signature has no such parameter.
  bool has(std::string_view name) const;

  /// A tensor, or a number as a literal.
  Value operator[](std::string_view name) const;
  std::optional<Value> optional(std::string_view name) const;
  std::vector<Value> values(std::string_view name) const;
  std::vector<std::optional<Value>> optional_values(std::string_view name) const;

  int64_t integer(std::string_view name) const;
  int64_t integer_or(std::string_view name, int64_t otherwise) const {
    return has(name) ? integer(name) : otherwise;
  }
  /// None gives an empty list, and a lone integer a list of one.
  std::vector<int64_t> integers(std::string_view name) const;
  double real(std::string_view name) const;
  double real_or(std::string_view name, double otherwise) const { return has(name) ? real(name) : otherwise; }
  /// A list of exactly `length` numbers.
  std::vector<double> reals(std::string_view name, int length) const;
  /// None is false.
  bool flag(std::string_view name) const { return has(name) && integer(name) != 0; }
  const std::string& text(std::string_view name) const;
  DType dtype_or(DType otherwise, std::string_view name = "dtype") const;

 private:
  Value to_value(const Attribute& attribute) const;

  const Signature& signature_;
  const std::vector<Argument>& arguments_;
  std::vector<Value> inputs_;
};

/// Throws an InputError unless `holds`.
template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) throw InputError(format, std::forward<Args>(args)...);
}

}  // namespace dtplan
