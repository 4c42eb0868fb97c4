#include "planner/step/passes/recipe.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "planner/base/text.h"

namespace dtplan {

int Pipeline::stage_of_origin(int node) const {
  return static_cast<int>(std::ranges::upper_bound(starts, node) - starts.begin()) - 1;
}

Recompute Recipe::max_recompute() const {
  if (pipeline) return std::ranges::max(pipeline->recompute);
  return recomputed_blocks > 0 ? recompute : others;
}

std::string describe_recomputation(const Recipe& recipe) {
  if (recipe.pipeline && recipe.recomputes()) {
    std::vector<std::string> parts;
    for (const Recompute level :
         {Recompute::full, Recompute::mlp, Recompute::selective, Recompute::pointwise}) {
      if (const auto stages = std::ranges::count(recipe.pipeline->recompute, level); stages > 0)
        parts.push_back(fmt::format("{} in {} stage{}", to_string(level), stages, stages == 1 ? "" : "s"));
    }
    return join(parts, " and ");
  }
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
  if (recipe.sums_in_half) parts.emplace_back("16-bit gradients");
  if (recipe.fp8 != Fp8::none) parts.push_back(to_string(recipe.fp8) + " fp8");
  if (recipe.expert_imbalance)
    parts.push_back(fmt::format("dropless experts at imbalance {:g}", *recipe.expert_imbalance));
  if (recipe.is_fused)
    parts.emplace_back(!recipe.fuses_model ? "only the loss fused"
                       : recipe.fuses_loss ? "fused"
                                           : "fused but for the loss");
  if (recipe.microbatches > 1) parts.push_back(fmt::format("{} micro-batches", recipe.microbatches));
  if (recipe.pipeline)
    parts.push_back(
        fmt::format("{} over {} stages", to_string(recipe.pipeline->kind), recipe.pipeline->stages()));
  if (recipe.balances_microbatches) parts.emplace_back("experts balanced in each");
  if (recipe.loss_chunks > 1) parts.push_back(fmt::format("loss in {} chunks", recipe.loss_chunks));
  if (recipe.key_head_copies > 1)
    parts.push_back(fmt::format("{} copies of each key head", recipe.key_head_copies));
  if (recipe.recomputes()) parts.push_back("recompute " + describe_recomputation(recipe));
  return join(parts, ", ");
}

}  // namespace dtplan
