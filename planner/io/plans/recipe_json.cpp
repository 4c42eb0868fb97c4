#include <algorithm>

#include "planner/base/text.h"
#include "planner/io/plans/plan_json.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::io {
namespace {

constexpr std::array<std::string_view, 2> kPrecisionNames = {"pure", "mixed"};
constexpr std::array<std::string_view, 2> kBalanceNames = {"batch", "microbatch"};

template <class Choice, size_t Size>
void read_choice(const Field& object, std::string_view key, const std::array<std::string_view, Size>& names,
                 Choice& choice) {
  const std::optional<Field> field = object.find(key);
  if (!field) return;
  const auto found = std::ranges::find(names, lowercase(field->text()));
  if (found == names.end())
    field->fail("'{}' is not one of {}", field->text(), join({names.begin(), names.end()}, ", "));
  choice = static_cast<Choice>(found - names.begin());
}

void read_count(const Field& object, std::string_view key, int least, int most, int& number) {
  const std::optional<Field> field = object.find(key);
  if (!field) return;
  if (field->integer() < least || field->integer() > most)
    field->fail("{} is not between {} and {}", field->integer(), least, most);
  number = static_cast<int>(field->integer());
}

}  // namespace

Json to_json(const Recipe& recipe) {
  Json json = {{"optimizer", to_string(recipe.optimizer)},
               {"precision", kPrecisionNames[recipe.is_mixed ? 1 : 0]},
               {"fused", recipe.is_fused},
               {"microbatches", recipe.microbatches},
               {"recompute", to_string(recipe.recompute)},
               {"recomputed_blocks", recipe.recomputed_blocks},
               {"other_blocks", to_string(recipe.others)}};
  if (recipe.expert_imbalance) json["expert_imbalance"] = *recipe.expert_imbalance;
  if (recipe.balances_microbatches) json["balance_loss"] = "microbatch";
  return json;
}

Recipe recipe_from_json(const Field& field) {
  field.allow_only({"optimizer", "precision", "fused", "microbatches", "recompute", "recomputed_blocks",
                    "other_blocks", "expert_imbalance", "balance_loss"});
  Recipe recipe;
  read_choice(field, "optimizer", kOptimizerNames, recipe.optimizer);
  read_choice(field, "precision", kPrecisionNames, recipe.is_mixed);
  read_choice(field, "balance_loss", kBalanceNames, recipe.balances_microbatches);
  recipe.is_fused = field.flag_or("fused", false);
  read_count(field, "microbatches", 1, kMaxMicrobatches, recipe.microbatches);
  read_choice(field, "recompute", kRecomputeNames, recipe.recompute);
  read_count(field, "recomputed_blocks", 0, INT32_MAX, recipe.recomputed_blocks);
  read_choice(field, "other_blocks", kRecomputeNames, recipe.others);
  if (const std::optional<Field> given = field.find("expert_imbalance")) {
    recipe.expert_imbalance = given->real();
    if (!(given->real() >= 1 && given->real() <= kMaxExpertImbalance))
      given->fail("it must be from 1 to {}", kMaxExpertImbalance);
  }
  return recipe;
}

}  // namespace dtplan::io
