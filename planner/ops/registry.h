#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "planner/ops/call.h"

namespace dtplan {

/// What an operator's body returns: one value, or a list.
struct Results {
  Results(Value value) : values{value} {}
  Results(std::vector<Value> list) : values(std::move(list)) {}
  Results(std::initializer_list<Value> list) : values(list) {}
  std::vector<Value> values;
};

using BodyWriter = std::function<Results(const Call&)>;

struct Definition {
  Signature signature;
  BodyWriter write;
};

/// An operator's name in full, and its definition if it has one.
struct Resolution {
  std::string name;
  const Definition* definition = nullptr;
};

class Registry {
 public:
  /// Holds every operator of planner/ops/aten.
  static const Registry& built_in();

  /// See Signature::parse for the notation.
  void define(std::string_view signature, BodyWriter write);

  /// Accepts "mm", "aten.mm", "aten.mm.default", "aten::mm" and "torch.ops.aten.mm.default".
  /// With no overload named, the arguments pick one. Throws if the operator is known and they suit none.
  Resolution resolve(std::string_view name, const std::vector<Argument>& arguments) const;

  /// Every overload's full name, sorted.
  std::vector<std::string> names() const;

 private:
  std::map<std::string, std::vector<Definition>, std::less<>> definitions_;
};

}  // namespace dtplan
