#include <algorithm>

#include "planner/base/text.h"
#include "planner/io/plans/plan_json.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::io {
namespace {

constexpr std::array<std::string_view, 2> kPrecisionNames = {"pure", "mixed"};
constexpr std::array<std::string_view, 2> kBalanceNames = {"batch", "microbatch"};

template <class Choice, size_t Size>
Choice choice_from(const Field& field, const std::array<std::string_view, Size>& names) {
  const auto found = std::ranges::find(names, lowercase(field.text()));
  if (found == names.end())
    field.fail("'{}' is not one of {}", field.text(), join({names.begin(), names.end()}, ", "));
  return static_cast<Choice>(found - names.begin());
}

template <class Choice, size_t Size>
void read_choice(const Field& object, std::string_view key, const std::array<std::string_view, Size>& names,
                 Choice& choice) {
  if (const std::optional<Field> field = object.find(key)) choice = choice_from<Choice>(*field, names);
}

void read_count(const Field& object, std::string_view key, int least, int most, int& number) {
  const std::optional<Field> field = object.find(key);
  if (!field) return;
  if (field->integer() < least || field->integer() > most)
    field->fail("{} is not between {} and {}", field->integer(), least, most);
  number = static_cast<int>(field->integer());
}

Json pipeline_json(const Pipeline& pipeline) {
  Json stages = Json::array(), tasks = Json::array();
  for (int stage = 0; stage < pipeline.stages(); ++stage)
    stages.push_back(
        {{"first_op", pipeline.starts[stage]}, {"recompute", to_string(pipeline.recompute[stage])}});
  for (const std::vector<Task>& row : pipeline.schedule) tasks.push_back(to_string(row));
  return {{"schedule", to_string(pipeline.kind)}, {"stages", stages}, {"tasks", tasks}};
}

Pipeline pipeline_from(const Field& field) {
  field.allow_only({"schedule", "stages", "tasks"});
  Pipeline pipeline{choice_from<ScheduleKind>(field["schedule"], kScheduleNames), {}, {}, {}};
  for (const Field& stage : field["stages"].items()) {
    stage.allow_only({"first_op", "recompute"});
    const bool is_first = pipeline.starts.empty();
    int start = is_first ? 0 : pipeline.starts.back();
    read_count(stage, "first_op", start, is_first ? 0 : INT32_MAX, start);
    pipeline.starts.push_back(start);
    pipeline.recompute.push_back(choice_from<Recompute>(stage["recompute"], kRecomputeNames));
  }
  if (pipeline.starts.empty() || pipeline.stages() > kMaxStages)
    field["stages"].fail("give 1 to {} stages", kMaxStages);
  for (const Field& row : field["tasks"].items())
    pipeline.schedule.push_back(
        at_place([&] { return row.path(); }, [&] { return parse_tasks(row.text()); }));
  return pipeline;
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
  if (recipe.separates_losses) json["losses_apart"] = true;
  if (recipe.sums_in_half) json["half_gradients"] = true;
  if (recipe.fp8 != Fp8::none) json["fp8"] = to_string(recipe.fp8);
  if (!recipe.fuses_loss) json["unfused_loss"] = true;
  if (!recipe.fuses_model) json["unfused_model"] = true;
  if (recipe.loss_chunks > 1) json["loss_chunks"] = recipe.loss_chunks;
  if (recipe.key_head_copies > 1) json["key_head_copies"] = recipe.key_head_copies;
  if (recipe.pipeline) json["pipeline"] = pipeline_json(*recipe.pipeline);
  return json;
}

Recipe recipe_from_json(const Field& field) {
  field.allow_only({"optimizer", "precision", "fused", "microbatches", "recompute", "recomputed_blocks",
                    "other_blocks", "expert_imbalance", "balance_loss", "losses_apart", "pipeline",
                    "half_gradients", "fp8", "unfused_loss", "unfused_model", "loss_chunks",
                    "key_head_copies"});
  Recipe recipe;
  read_choice(field, "optimizer", kOptimizerNames, recipe.optimizer);
  read_choice(field, "precision", kPrecisionNames, recipe.is_mixed);
  read_choice(field, "balance_loss", kBalanceNames, recipe.balances_microbatches);
  read_choice(field, "fp8", kFp8Names, recipe.fp8);
  recipe.sums_in_half = field.flag_or("half_gradients", false);
  recipe.fuses_loss = !field.flag_or("unfused_loss", false);
  recipe.fuses_model = !field.flag_or("unfused_model", false);
  recipe.is_fused = field.flag_or("fused", false);
  recipe.separates_losses = field.flag_or("losses_apart", false);
  read_count(field, "microbatches", 1, kMaxMicrobatches, recipe.microbatches);
  read_count(field, "loss_chunks", 1, kMaxLossChunks, recipe.loss_chunks);
  read_count(field, "key_head_copies", 1, kMaxKeyHeadCopies, recipe.key_head_copies);
  read_choice(field, "recompute", kRecomputeNames, recipe.recompute);
  read_count(field, "recomputed_blocks", 0, INT32_MAX, recipe.recomputed_blocks);
  read_choice(field, "other_blocks", kRecomputeNames, recipe.others);
  if (const std::optional<Field> given = field.find("expert_imbalance")) {
    recipe.expert_imbalance = given->real();
    if (!(given->real() >= 1 && given->real() <= kMaxExpertImbalance))
      given->fail("it must be from 1 to {}", kMaxExpertImbalance);
  }
  if (field.find("pipeline")) recipe.pipeline = pipeline_from(field["pipeline"]);
  return recipe;
}

}  // namespace dtplan::io
