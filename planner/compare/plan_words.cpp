#include "planner/compare/plan_words.h"

#include <fmt/core.h>

#include "planner/base/text.h"

namespace dtplan {

std::string placement_words(const Plan& plan, TensorId tensor, const Placement& placement) {
  return join(plan.text(tensor, placement), ",");
}

std::string strategy_words(const Plan& plan, const Node& node, const Strategy& strategy) {
  std::string text;
  for (int slot = 0; slot < count(node.inputs); ++slot) {
    if (node.body().reads[slot])
      text += placement_words(plan, node.inputs[slot], strategy.inputs[slot]) + " ";
  }
  text += "->";
  for (int result = 0; result < count(node.outputs); ++result)
    text += " " + placement_words(plan, node.outputs[result], strategy.outputs[result]);
  return text;
}

}  // namespace dtplan
