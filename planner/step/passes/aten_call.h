#pragma once

#include <algorithm>
#include <limits>

#include "planner/ir/graph.h"

namespace dtplan {

/// For passes that look for a pattern of PyTorch's operators: a node's arguments by name. A derived backward
/// op has those of its forward op.
class AtenCall {
 public:
  explicit AtenCall(const Node& node) : node_(node), stem_(node.operation->name) {
    stem_.remove_prefix(stem_.find('.') + 1);
    stem_ = stem_.substr(0, stem_.find('.'));
    if (stem_.ends_with('_')) stem_.remove_suffix(1);
  }

  /// Whether it is any overload of one of these operators, in place or not.
  bool is(std::initializer_list<std::string_view> stems, OpForm form = OpForm::forward) const {
    return node_.operation->traits.form == form && std::ranges::count(stems, stem_) > 0;
  }
  /// Null if it is left out or None.
  const Attribute* find(std::string_view name) const {
    const auto found = std::ranges::find(node_.operation->arguments, name, &Argument::name);
    return found == node_.operation->arguments.end() || found->value.is_none() ? nullptr : &found->value;
  }
  /// The first of these arguments that is a tensor or a list of just one; else kNone.
  TensorId tensor(std::initializer_list<std::string_view> names) const {
    const int found = slot(names);
    return found == kNone ? kNone : node_.inputs[found];
  }
  /// NaN if the argument is no number.
  double number(std::string_view name, double otherwise) const {
    const Attribute* given = find(name);
    if (given == nullptr) return otherwise;
    if (const auto* flag = given->as<bool>()) return *flag ? 1 : 0;
    if (const auto* whole = given->as<int64_t>()) return static_cast<double>(*whole);
    return given->as<double>() != nullptr ? *given->as<double>() : std::numeric_limits<double>::quiet_NaN();
  }
  /// Of a derived backward op: the result that is the gradient of that argument, or kNone.
  TensorId gradient_of(std::initializer_list<std::string_view> names) const {
    const Attribute::List& slots = *find("of_inputs")->as<Attribute::List>();
    const auto found =
        std::ranges::find(slots, slot(names), [](const Attribute& one) { return *one.as<int64_t>(); });
    return found == slots.end() ? kNone : node_.outputs[found - slots.begin()];
  }

 private:
  int slot(std::initializer_list<std::string_view> names) const {
    for (const std::string_view name : names) {
      const Attribute* given = find(name);
      if (given == nullptr) continue;
      if (const auto* list = given->as<Attribute::List>(); list != nullptr && list->size() == 1)
        given = list->data();
      if (const auto* own = given->as<Slot>()) return own->index;
    }
    return kNone;
  }

  const Node& node_;
  std::string_view stem_;
};

}  // namespace dtplan
