#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/ops/registry/registry.h"

namespace dtplan {

/// A body over known operators.
struct OpList {
  struct Op {
    std::string op;
    std::vector<Argument> arguments;  ///< A Slot indexes `names`. The string "$c" stands for the attribute c.
    std::vector<std::string> results;
  };
  std::vector<std::string> names;
  std::vector<Op> ops;
  std::vector<std::string> results;  ///< An empty name is no result.
};

/// An operator that is given as data.
struct CustomOperator {
  std::string name;
  std::vector<std::string> inputs;  ///< If empty, it takes the arguments of the operator that it overrides.
  std::vector<Argument> attributes;

  /// As an einsum, with any number of results: "mk,nk->mn". If empty, the rule is derived from `forward`.
  std::string rule;
  std::string whole;                             ///< The letters that cannot be split.
  Reduction reduction;                           ///< Over the letters that a result lacks.
  std::vector<std::vector<std::string>> linear;  ///< Sets of inputs in which it is linear together.
  double flops = 0;                              ///< For each combination of the letters' values.

  std::optional<OpList> forward;
  /// Sees the inputs, the forward body's tensors, and "grad_NAME" for each result. Gives one gradient an
  /// input.
  std::optional<OpList> backward;
  std::vector<Shape> example;
};

/// `known`, and over it this operator.
std::shared_ptr<const Registry> with_custom_operator(const std::shared_ptr<const Registry>& known,
                                                     const CustomOperator& op);

}  // namespace dtplan
