#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace dtplan {

/// Stands for the tensor at this index of a node's inputs.
struct Slot {
  int index = 0;
};

/// The value of one argument of an operator. `std::monostate` is Python's None.
struct Attribute {
  using List = std::vector<Attribute>;
  std::variant<std::monostate, bool, int64_t, double, std::string, Slot, List> value;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
  bool is_none() const { return as<std::monostate>() != nullptr; }
  bool is_number() const {
    return as<bool>() != nullptr || as<int64_t>() != nullptr || as<double>() != nullptr;
  }
  bool holds_tensor() const;
};

struct Argument {
  std::string name;
  Attribute value;
};

/// Calls `change` on the index in each Slot of `attribute`.
template <class Change>
void for_each_slot(Attribute& attribute, Change&& change) {
  if (auto* slot = std::get_if<Slot>(&attribute.value)) {
    change(slot->index);
  } else if (auto* items = std::get_if<Attribute::List>(&attribute.value)) {
    for (Attribute& item : *items) for_each_slot(item, change);
  }
}

/// Different attributes give different text.
std::string to_string(const Attribute& attribute);

}  // namespace dtplan
