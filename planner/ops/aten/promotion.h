#pragma once

#include "planner/ops/aten/families.h"

namespace dtplan::aten {

/// The dtype that a pointwise operator works in and returns.
enum class Promotion {
  common,    ///< The promoted dtype of its Tensor arguments.
  floating,  ///< The same, but integers become float32.
  compare,   ///< Works in the promoted dtype, and returns bool.
};

/// The Tensor and Scalar arguments of a pointwise operator, in order, all in the type that it computes in.
/// One that is None is left out.
struct Operands {
  const Call& call;
  std::vector<Value> values;
  Value operator[](int index) const { return values[index]; }
};

/// Defines an operator whose `formula` is rounded once, to the dtype that PyTorch gives.
void pointwise(Registry& registry, std::string_view signature, Promotion promotion,
               std::function<Value(const Operands&)> formula);

/// NAME(Tensor self), for one name or several.
void unary(Registry& registry, std::string_view name, Promotion promotion, prim::Function function);
void unary(Registry& registry, std::initializer_list<std::string_view> names, Promotion promotion,
           Value (*formula)(Value));
/// NAME(Tensor self, Tensor other).
void binary(Registry& registry, std::initializer_list<std::string_view> names, Promotion promotion,
            Value (*formula)(Value, Value));

}  // namespace dtplan::aten
