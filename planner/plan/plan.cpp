#include "planner/plan/plan.h"

#include <numeric>

namespace dtplan {

int64_t Summary::device_memory_bytes() const {
  return std::accumulate(overheads.begin(), overheads.end(), peak_memory_bytes, checked_add);
}

PlacementText ShardedStep::text(TensorId tensor, const Placement& placement) const {
  return format_placement(placement, graph().tensors[tensor].type.shape, mesh);
}

PlacementText ShardedStep::input_text(int input) const {
  const TensorId tensor = graph().inputs[input].tensor;
  const auto pin = model().tensor_pins.find(tensor);
  if (pin == model().tensor_pins.end()) return text(tensor, inputs[input]);
  return respell_placement(pin->second, graph().tensors[tensor].type, mesh);
}

PlacementText ShardedStep::output_text(int output) const {
  const GraphOutput& own = graph().outputs[output];
  if (const PlacementText* pin = model().output_pin(output))
    return respell_placement(*pin, graph().tensors[own.tensor].type, mesh);
  return own.placed_like() != kNone ? input_text(own.placed_like()) : text(own.tensor, outputs[output]);
}

}  // namespace dtplan
