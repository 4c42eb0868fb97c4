#include "planner/plan/plan.h"

namespace dtplan {

PlacementText Plan::text(TensorId tensor, const Placement& placement) const {
  return format_placement(placement, graph().tensors[tensor].type.shape, mesh);
}

PlacementText Plan::input_text(int input) const {
  const TensorId tensor = graph().inputs[input].tensor;
  const auto pin = model.tensor_pins.find(tensor);
  if (pin == model.tensor_pins.end()) return text(tensor, inputs[input]);
  return respell_placement(pin->second, graph().tensors[tensor].type, mesh);
}

PlacementText Plan::output_text(int output) const {
  const auto [tensor, gradient_of] = graph().outputs[output];
  const auto pin = model.output_pins.find(output);
  if (pin != model.output_pins.end())
    return respell_placement(pin->second, graph().tensors[tensor].type, mesh);
  return gradient_of != kNone ? input_text(gradient_of) : text(tensor, outputs[output]);
}

}  // namespace dtplan
