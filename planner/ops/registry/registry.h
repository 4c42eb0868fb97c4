#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/ops/tracing/call.h"

namespace dtplan {

/// What an operator's body returns: one value, or a list.
struct Results {
  Results(Value value) : values{value} {}
  Results(std::vector<Value> list) : values(std::move(list)) {}
  Results(std::initializer_list<Value> list) : values(list) {}

  /// Adds a result that is also the new contents of the input `target`. A graph need not name it.
  void write(Value target, Value contents) {
    writes.push_back({target, count(values)});
    values.push_back(contents);
  }

  struct Write {
    Value target;
    int result;
  };
  std::vector<Value> values;
  std::vector<Write> writes;
  /// Set if PyTorch's result shares storage with `self`, though the body looks its elements up.
  bool aliases_input = false;
};

using BodyWriter = std::function<Results(const Call&)>;
/// From the call, its results and their gradients, to the gradients of the given inputs.
using BackwardWriter = std::function<std::vector<Value>(const Call&, const std::vector<Value>& results,
                                                        const std::vector<std::optional<Value>>& gradients,
                                                        const std::vector<Value>& inputs)>;

class Derivation;
/// Adds to a graph the ops that PyTorch's autograd runs for one call's gradients. See derivation.h.
using Derivative = std::function<void(Derivation&)>;

struct Definition {
  Signature signature;
  BodyWriter write;
  /// For a custom operator: its body over known ops, its own backward body, and shapes to try it on.
  BodyWriter write_inline{};
  BackwardWriter write_backward{};
  std::vector<Shape> example{};
  bool can_run = true;
  /// For one element of a list op: how many of its last results all elements share, and write in turn.
  int shared_results = 0;
  OpTraits traits{};
  Derivative derivative{};  ///< If there is none, the backward op is derived from the body.

  /// The body over known ops, without any custom rule around it.
  const BodyWriter& plain_body() const { return write_inline ? write_inline : write; }
};
using DefinitionPtr = std::shared_ptr<const Definition>;

/// An operator's name in full, and its definition if it has one.
struct Resolution {
  std::string name;
  DefinitionPtr definition;
};

/// "aten.add" and "Tensor". The overload is empty if none was written.
struct OperatorName {
  std::string base, overload;
};

struct WrappingForm;

class Registry {
 public:
  /// What is defined here hides the operators of the same name in `parent`.
  explicit Registry(std::shared_ptr<const Registry> parent = nullptr) : parent_(std::move(parent)) {}

  /// Holds every operator of planner/ops/aten and planner/ops/exchanges.
  static const std::shared_ptr<const Registry>& built_in();

  /// See Signature::parse for the notation.
  void define(std::string_view signature, BodyWriter write) { define(signature, {}, std::move(write)); }
  void define(std::string_view signature, OpTraits traits, BodyWriter write);
  void define(Definition definition);
  /// Gives this to the definition of `name`, such as "aten.mul.Tensor", which must be in this registry.
  void set_derivative(std::string_view name, Derivative derivative);

  /// Accepts "mm", "aten.mm", "aten.mm.default", "aten::mm" and "torch.ops.aten.mm.default".
  OperatorName parse_name(std::string_view written) const;
  /// The overloads of "aten.add"; none if it is unknown.
  const std::vector<DefinitionPtr>& definitions(const std::string& base) const;

  /// As definitions(); but for an in-place name that has none, the definitions that it is derived from.
  std::vector<DefinitionPtr> definitions_behind(const std::string& base) const;

  /// Finds or derives the definition. With no overload named, the arguments pick one.
  /// Throws if the operator is known and the arguments suit none of its definitions.
  Resolution resolve(std::string_view name, const std::vector<Argument>& arguments) const;

  /// Every overload's full name, derived forms included, sorted.
  std::vector<std::string> names() const;

 private:
  /// Tells "add.Tensor", an operator and its overload, from "my.linear", a namespace and its operator.
  bool lacks_namespace(const std::string& name) const;
  /// The definitions that an in-place or out= form of `base` may come from.
  std::vector<DefinitionPtr> sources_of(const std::string& base) const;
  Resolution resolve_wrapped(const WrappingForm& form, std::string_view name,
                             const std::vector<Argument>& arguments) const;

  std::shared_ptr<const Registry> parent_;
  std::map<std::string, std::vector<DefinitionPtr>, std::less<>> definitions_;
};

/// did_you_mean(), for an operator that may be written with no namespace or no overload.
std::string operator_hint(const Registry& registry, std::string_view written);

}  // namespace dtplan
