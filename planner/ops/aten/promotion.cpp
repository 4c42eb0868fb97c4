#include "planner/ops/aten/promotion.h"

namespace dtplan::aten {

void pointwise(Registry& registry, std::string_view signature, Promotion promotion,
               std::function<Value(const Operands&)> formula) {
  registry.define(signature, [promotion, formula = std::move(formula)](const Call& call) {
    Operands operands{call, {}};
    std::vector<Value> tensors;
    for (const Parameter& parameter : call.signature().parameters) {
      if (parameter.type > Parameter::number || !call.has(parameter.name)) continue;
      operands.values.push_back(call[parameter.name]);
      if (parameter.type == Parameter::tensor) tensors.push_back(operands.values.back());
    }
    const DType common = result_type(tensors);
    const DType dtype = promotion == Promotion::floating ? floating_type(common) : common;
    const bool compares = promotion == Promotion::compare;
    for (Value& value : operands.values) value = cast(value, compares ? dtype : compute_type(dtype));
    const Value result = cast(formula(operands), compares ? DType::boolean : dtype);
    return result.equation().as<prim::Input>() != nullptr ? copy(result) : result;
  });
}

void unary(Registry& registry, std::string_view name, Promotion promotion, prim::Function function) {
  pointwise(registry, fmt::format("{}(Tensor self)", name), promotion,
            [function](const Operands& x) { return apply(function, x[0]); });
}

void unary(Registry& registry, std::initializer_list<std::string_view> names, Promotion promotion,
           Value (*formula)(Value)) {
  for (const std::string_view name : names) {
    pointwise(registry, fmt::format("{}(Tensor self)", name), promotion,
              [formula](const Operands& x) { return formula(x[0]); });
  }
}

void binary(Registry& registry, std::initializer_list<std::string_view> names, Promotion promotion,
            Value (*formula)(Value, Value)) {
  for (const std::string_view name : names) {
    pointwise(registry, fmt::format("{}(Tensor self, Tensor other)", name), promotion,
              [formula](const Operands& x) { return formula(x[0], x[1]); });
  }
}

}  // namespace dtplan::aten
