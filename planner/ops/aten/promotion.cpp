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
    return result.step().as<prim::Input>() != nullptr ? copy(result) : result;
  });
}

}  // namespace dtplan::aten
