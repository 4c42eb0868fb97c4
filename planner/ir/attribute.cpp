#include "planner/ir/attribute.h"

#include <fmt/core.h>

#include <algorithm>

#include "planner/base/overloaded.h"

namespace dtplan {

bool Attribute::holds_tensor() const {
  if (const List* items = as<List>()) return std::ranges::any_of(*items, &Attribute::holds_tensor);
  return as<Slot>() != nullptr;
}

std::string to_string(const Attribute& attribute) {
  return std::visit(Overloaded{
                        [](std::monostate) -> std::string { return "None"; },
                        [](bool flag) -> std::string { return flag ? "True" : "False"; },
                        [](int64_t integer) { return std::to_string(integer); },
                        [](double real) { return fmt::format("{:#}", real); },
                        [](const std::string& text) { return fmt::format("{:?}", text); },
                        [](Slot slot) { return "tensor " + std::to_string(slot.index); },
                        [](const Attribute::List& items) {
                          std::string text = "[";
                          for (const Attribute& item : items) {
                            text += (text.size() > 1 ? ", " : "") + to_string(item);
                          }
                          return text + "]";
                        },
                    },
                    attribute.value);
}

}  // namespace dtplan
