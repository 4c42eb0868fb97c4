#include "planner/ops/tracing/signature.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "planner/base/error.h"
#include "planner/base/text.h"

namespace dtplan {
namespace {

Attribute parse_default(std::string_view text) {
  if (text == "None") return {};
  if (text == "True" || text == "False") return {text == "True"};
  if (const auto integer = parse_integer(text)) return {*integer};
  if (const auto real = parse_real(text)) return {*real};
  const std::string_view inside = text.substr(1, text.size() - 2);
  if (text.starts_with('\'')) return {std::string(inside)};
  if (!text.starts_with('[')) return {std::string(text)};
  Attribute::List items;
  for (const std::string_view item : split(inside, ',')) items.push_back(parse_default(item));
  return {items};
}

Parameter::Type parse_type(std::string_view name) {
  if (name == "Tensor") return Parameter::tensor;
  if (name == "Scalar" || name == "float") return Parameter::number;
  if (name == "int") return Parameter::integer;
  if (name == "bool") return Parameter::flag;
  if (name == "str" || name == "ScalarType") return Parameter::text;
  throw std::logic_error("a signature has the unknown type " + std::string(name));
}

Parameter parse_parameter(std::string_view text) {
  const std::string_view type = text.substr(0, text.find(' '));
  const std::vector<std::string_view> sides = split(text.substr(type.size()), '=');
  Parameter parameter{std::string(sides.at(0)), parse_type(type.substr(0, type.find_first_of("?["))),
                      type.find('[') != std::string_view::npos, type.ends_with('?'), std::nullopt};
  if (parameter.is_optional) parameter.default_value = Attribute{};
  if (sides.size() > 1) parameter.default_value = parse_default(sides[1]);
  return parameter;
}

bool is_of_type(const Attribute& value, Parameter::Type type) {
  const double* real = value.as<double>();
  switch (type) {
    case Parameter::tensor:
    case Parameter::number:
      return value.as<Slot>() != nullptr || value.is_number();
    case Parameter::integer:
      return real != nullptr ? std::abs(*real) < 9e15 && *real == std::floor(*real) : value.is_number();
    case Parameter::flag:
      return value.is_number() && real == nullptr;
    default:
      return value.as<std::string>() != nullptr;
  }
}

}  // namespace

bool Parameter::accepts(const Attribute& value) const {
  if (value.is_none()) return is_optional;
  const auto* items = value.as<Attribute::List>();
  if (items == nullptr) return is_of_type(value, type) && (!is_list || type == integer);
  return is_list && std::ranges::all_of(*items, [&](const Attribute& item) {
           return type == tensor ? item.as<Slot>() != nullptr || item.is_none() : is_of_type(item, type);
         });
}

Signature Signature::parse(std::string_view text) {
  const size_t open = text.find('(');
  std::string_view head = text.substr(0, open);
  Signature signature;
  signature.name = "aten.";
  if (const size_t colons = head.find("::"); colons != std::string_view::npos) {
    signature.name = std::string(head.substr(0, colons)) + ".";
    head.remove_prefix(colons + 2);
  }
  const size_t dot = head.find('.');
  signature.name += head.substr(0, dot);
  for (const auto overload : split(dot == std::string_view::npos ? "default" : head.substr(dot + 1), '|')) {
    signature.overloads.emplace_back(overload);
  }
  signature.parameter_text = text.substr(open + 1, text.size() - open - 2);
  for (const auto parameter : split(signature.parameter_text, ','))
    signature.parameters.push_back(parse_parameter(parameter));
  return signature;
}

const Parameter* Signature::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found == parameters.end() ? nullptr : &*found;
}

std::string Signature::mismatch(const std::vector<Argument>& arguments) const {
  for (const Argument& argument : arguments) {
    const Parameter* parameter = find(argument.name);
    if (parameter == nullptr && !is_ignored_argument(argument.name)) {
      return fmt::format("there is no argument '{}'", argument.name);
    }
    if (parameter != nullptr && !parameter->accepts(argument.value)) {
      return fmt::format(
          "argument '{}' cannot be {}", argument.name,
          argument.value.holds_tensor() ? "given as a tensor in that form" : to_string(argument.value));
    }
  }
  for (const Parameter& parameter : parameters) {
    if (!parameter.default_value && std::ranges::count(arguments, parameter.name, &Argument::name) == 0) {
      return fmt::format("argument '{}' is missing", parameter.name);
    }
  }
  return "";
}

bool is_ignored_argument(std::string_view name) {
  constexpr std::array<std::string_view, 9> kIgnored = {"cudnn_enabled", "layout",        "device",
                                                        "pin_memory",    "memory_format", "non_blocking",
                                                        "generator",     "implicit",      "cudnn_enable"};
  return std::ranges::find(kIgnored, name) != kIgnored.end();
}

}  // namespace dtplan
