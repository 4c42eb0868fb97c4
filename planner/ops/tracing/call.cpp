#include "planner/ops/tracing/call.h"

#include <algorithm>
#include <stdexcept>

namespace dtplan {
namespace {

template <class Number>
Number number_in(const Attribute& attribute) {
  if (const auto* flag = attribute.as<bool>()) return *flag ? 1 : 0;
  if (const auto* integer = attribute.as<int64_t>()) return static_cast<Number>(*integer);
  if (const auto* real = attribute.as<double>()) return static_cast<Number>(*real);
  throw InputError("a number is needed, not {}", to_string(attribute));
}

Attribute::List items_in(const Attribute& attribute) {
  if (const auto* items = attribute.as<Attribute::List>()) return *items;
  return attribute.is_none() ? Attribute::List{} : Attribute::List{attribute};
}

}  // namespace

const Attribute& Call::attribute(std::string_view name) const {
  const auto given = std::ranges::find(arguments_, name, &Argument::name);
  if (given != arguments_.end()) return given->value;
  const Parameter* parameter = signature_.find(name);
  if (parameter == nullptr || !parameter->default_value) {
    throw std::logic_error(fmt::format("{} reads '{}', which its signature lacks", signature_.name, name));
  }
  return *parameter->default_value;
}

Value Call::input(int64_t slot) const {
  require(!inputs_.empty(), "none of its arguments is a tensor; give it one");
  return inputs_[wrap_dim(slot, count(inputs_))];
}

Value Call::to_value(const Attribute& attribute) const {
  if (const auto* slot = attribute.as<Slot>()) return inputs_[slot->index];
  if (const auto* flag = attribute.as<bool>()) return *flag;
  if (const auto* integer = attribute.as<int64_t>()) return *integer;
  if (const auto* real = attribute.as<double>()) return *real;
  throw InputError("a tensor is needed, not {}", to_string(attribute));
}

bool Call::has(std::string_view name) const {
  return signature_.find(name) != nullptr && !attribute(name).is_none();
}
Value Call::operator[](std::string_view name) const { return to_value(attribute(name)); }

std::optional<Value> Call::optional(std::string_view name) const {
  return has(name) ? std::optional((*this)[name]) : std::nullopt;
}

std::vector<Value> Call::values(std::string_view name) const {
  std::vector<Value> result;
  for (const Attribute& item : items_in(attribute(name))) result.push_back(to_value(item));
  return result;
}

std::vector<std::optional<Value>> Call::optional_values(std::string_view name) const {
  std::vector<std::optional<Value>> result;
  for (const Attribute& item : items_in(attribute(name))) {
    result.push_back(item.is_none() ? std::nullopt : std::optional(to_value(item)));
  }
  return result;
}

int64_t Call::integer(std::string_view name) const { return number_in<int64_t>(attribute(name)); }
double Call::real(std::string_view name) const { return number_in<double>(attribute(name)); }

std::vector<int64_t> Call::integers(std::string_view name) const {
  std::vector<int64_t> result;
  for (const Attribute& item : items_in(attribute(name))) result.push_back(number_in<int64_t>(item));
  return result;
}

std::vector<double> Call::reals(std::string_view name, int length) const {
  std::vector<double> result;
  for (const Attribute& item : items_in(attribute(name))) result.push_back(number_in<double>(item));
  require(count(result) == length, "{} must have {} entries, not {}", name, length, result.size());
  return result;
}

const std::string& Call::text(std::string_view name) const {
  const auto* text = attribute(name).as<std::string>();
  if (text == nullptr) throw InputError("argument '{}' must be a string", name);
  return *text;
}

DType Call::dtype_or(DType otherwise, std::string_view name) const {
  return has(name) ? parse_dtype(text(name)) : otherwise;
}

}  // namespace dtplan
