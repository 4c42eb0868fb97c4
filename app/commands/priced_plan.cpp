#include "app/commands/priced_plan.h"

#include <algorithm>

#include "app/flags/recorded_flags.h"
#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/plan/verify.h"

namespace dtplan::app {
namespace {

/// The flags that plan the plan's own graph again. They come from its fields, since its origin is optional
/// and may name files that are gone; the origin only says which choices were the user's.
io::Origin flags_of(const Plan& plan, const io::Origin& recorded) {
  io::Origin flags{{}, {{"--strategy", plan.strategy}, {"--seed", std::to_string(plan.seed)}}};
  const auto add_if = [&](bool holds, const char* flag, std::optional<std::string_view> value = {}) {
    if (holds) flags.options.push_back({flag, std::optional<std::string>(value)});
  };
  const auto given = [&](std::string_view flag) -> std::string {
    const auto option = std::ranges::find(recorded.options, flag, &io::Origin::Option::flag);
    return option == recorded.options.end() ? "auto" : lowercase(option->value.value_or(""));
  };
  const Recipe& recipe = plan.recipe();
  const bool is_for_pytorch = given("--target") == "torch";
  add_if(is_for_pytorch, "--target", "torch");
  add_if(!plan.fits_gpu, "--memory", plan.memory_limit ? fmt::format("{}B", *plan.memory_limit) : "none");
  add_if(plan.is_explicit, "--explicit");
  add_if(recipe.is_fused, "--fused");
  add_if(!recipe.fuses_loss, "--unfused-loss");
  add_if(recipe.sums_in_half, "--half-gradients");
  add_if(recipe.fp8 != Fp8::none, "--fp8", kFp8Names.at(static_cast<size_t>(recipe.fp8)));
  add_if(recipe.balances_microbatches, "--balance-loss", "microbatch");
  add_if(recipe.expert_imbalance.has_value(), "--expert-imbalance",
         fmt::format("{}", recipe.expert_imbalance.value_or(1)));
  add_if(!plan.outside_state, "--optimizer", kOptimizerNames.at(static_cast<size_t>(recipe.optimizer)));
  add_if(!(plan.outside_state ? plan.outside_state->is_mixed : recipe.is_mixed), "--precision", "pure");
  add_if(is_for_pytorch || given("--microbatches") != "auto", "--microbatches",
         std::to_string(recipe.microbatches));
  add_if(given("--loss-chunks") != "auto", "--loss-chunks", std::to_string(recipe.loss_chunks));
  add_if(is_for_pytorch || given("--recompute") != "auto", "--recompute",
         kRecomputeNames.at(static_cast<size_t>(recipe.max_recompute())));
  return flags;
}

}  // namespace

PlannedProgram lowered(io::Document document, const io::Path& path) {
  Program program = io::in_file(path, [&] { return lower(std::get<Plan>(document.contents)); });
  return {std::move(std::get<Plan>(document.contents)), std::move(program)};
}

PricedPlan open_priced(const std::string& path, int threads, ProgressLine& progress) {
  io::Document document = io::open_plan(path);
  Plan& plan = std::get<Plan>(document.contents);
  Summary recorded = plan.summary;
  Program program = io::in_file(path, [&] { return reprice(plan); });
  if (recorded.overheads == Overheads{}) recorded.overheads = plan.summary.overheads;  // As in 0.1.0's plans.
  recorded.step_floor = plan.summary.step_floor;
  if (recorded != plan.summary)
    logging::warn("{} records other costs than this dtplan gives it; these are this dtplan's", path);

  PlanOptions options = io::in_file(path, [&] {
    return RecordedFlags(flags_of(plan, document.origin), {}, threads)
        .planning()
        .options(progress, plan.cluster);
  });
  return {{std::move(plan), std::move(program)}, std::move(options)};
}

}  // namespace dtplan::app
