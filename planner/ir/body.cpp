#include "planner/ir/body.h"

#include <algorithm>

namespace dtplan {

bool Body::is_view() const {
  return std::ranges::count(reads, true) == 1 && std::ranges::all_of(steps, [](const Step& step) {
           return step.as<prim::Input>() != nullptr || step.as<prim::Reshape>() != nullptr ||
                  step.as<prim::Transpose>() != nullptr || step.as<prim::Broadcast>() != nullptr ||
                  step.as<prim::Slice>() != nullptr;
         });
}

bool Body::can_run() const {
  return std::ranges::none_of(steps, [](const Step& step) {
    const auto* custom = step.as<prim::Custom>();
    return step.as<prim::Opaque>() != nullptr || (custom != nullptr && !custom->kernel->body_for);
  });
}

int Body::first_read_slot() const {
  for (int slot = 0; slot < input_count(); ++slot) {
    if (reads[slot]) return slot;
  }
  return -1;
}

void Body::prune(int inputs) {
  std::vector<bool> needed(steps.size());
  for (const int result : results) needed[result] = true;
  for (int value = count(steps) - 1; value >= 0; --value) {
    if (!needed[value]) continue;
    for (const int operand : steps[value].operands) needed[operand] = true;
  }
  reads.assign(needed.begin(), needed.begin() + inputs);

  std::vector<int> new_id(steps.size(), -1);
  std::vector<Step> kept;
  for (int value = 0; value < count(steps); ++value) {
    if (value >= inputs && !needed[value]) continue;
    new_id[value] = count(kept);
    kept.push_back(std::move(steps[value]));
    for (int& operand : kept.back().operands) operand = new_id[operand];
  }
  steps = std::move(kept);
  for (int& result : results) result = new_id[result];
  for (ValueDim& whole : whole_dims) whole.value = new_id[whole.value];
  std::erase_if(whole_dims, [](const ValueDim& whole) { return whole.value < 0; });
  if (causal_rows) causal_rows->value = new_id[causal_rows->value];
  if (causal_rows && causal_rows->value < 0) causal_rows.reset();
}

}  // namespace dtplan
