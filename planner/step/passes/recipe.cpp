#include "planner/step/passes/recipe.h"

#include <fmt/core.h>

#include <vector>

#include "planner/base/text.h"

namespace dtplan {

std::string describe_recomputation(const Recipe& recipe) {
  if (recipe.recomputed_blocks == 0) return to_string(recipe.others);
  return fmt::format(
      "{} in {} block{}{}", to_string(recipe.recompute), recipe.recomputed_blocks,
      recipe.recomputed_blocks == 1 ? "" : "s",
      recipe.others == Recompute::none ? "" : " and " + to_string(recipe.others) + " in the rest");
}

std::string describe(const Recipe& recipe) {
  if (recipe.is_plain()) return "the graph as it is";
  std::vector<std::string> parts;
  if (recipe.optimizer != Optimizer::none)
    parts.push_back(to_string(recipe.optimizer) +
                    (recipe.is_mixed ? " in mixed precision" : " in pure precision"));
  if (recipe.expert_imbalance)
    parts.push_back(fmt::format("dropless experts at imbalance {:g}", *recipe.expert_imbalance));
  if (recipe.is_fused) parts.emplace_back("fused");
  if (recipe.microbatches > 1) parts.push_back(fmt::format("{} micro-batches", recipe.microbatches));
  if (recipe.balances_microbatches) parts.emplace_back("experts balanced in each");
  if (recipe.recomputes()) parts.push_back("recompute " + describe_recomputation(recipe));
  return join(parts, ", ");
}

}  // namespace dtplan
