#include "planner/ir/body.h"

#include <algorithm>

namespace dtplan {

bool Body::is_view() const {
  return std::ranges::count(reads, true) == 1 && std::ranges::all_of(equations, [](const Equation& equation) {
           return equation.as<prim::Input>() != nullptr || equation.as<prim::Reshape>() != nullptr ||
                  equation.as<prim::Transpose>() != nullptr || equation.as<prim::Broadcast>() != nullptr ||
                  equation.as<prim::Slice>() != nullptr;
         });
}

bool Body::can_run() const {
  return std::ranges::none_of(equations, [](const Equation& equation) {
    const auto* custom = equation.as<prim::Custom>();
    return equation.as<prim::Opaque>() != nullptr || (custom != nullptr && !custom->kernel->body_for);
  });
}

int Body::first_read_slot() const {
  for (int slot = 0; slot < input_count(); ++slot) {
    if (reads[slot]) return slot;
  }
  return -1;
}

void Body::prune(int inputs) {
  std::vector<bool> needed(equations.size());
  for (const int result : results) needed[result] = true;
  for (int value = count(equations) - 1; value >= 0; --value) {
    if (!needed[value]) continue;
    for (const int operand : equations[value].operands) needed[operand] = true;
  }
  reads.assign(needed.begin(), needed.begin() + inputs);

  std::vector<int> new_id(equations.size(), -1);
  std::vector<Equation> kept;
  for (int value = 0; value < count(equations); ++value) {
    if (value >= inputs && !needed[value]) continue;
    new_id[value] = count(kept);
    kept.push_back(std::move(equations[value]));
    for (int& operand : kept.back().operands) operand = new_id[operand];
  }
  equations = std::move(kept);
  for (int& result : results) result = new_id[result];
  for (ValueDim& whole : whole_dims) whole.value = new_id[whole.value];
  std::erase_if(whole_dims, [](const ValueDim& whole) { return whole.value < 0; });
  if (causal_rows) causal_rows->value = new_id[causal_rows->value];
  if (causal_rows && causal_rows->value < 0) causal_rows.reset();
}

}  // namespace dtplan
