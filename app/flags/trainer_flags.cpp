#include "app/flags/trainer_flags.h"

#include "app/flags/flag_values.h"
#include "planner/base/limits.h"

namespace dtplan::app {

std::vector<const CLI::Option*> TrainerFlags::add_to(CLI::App& command) {
  CLI::Option* settings = add_value(command, "--settings", "FILE", settings_,
                                    "Prices the layout in torchtitan's TOML, or in Megatron's arguments");
  for (const char* said :
       {"--mesh", "--strategy", "--microbatches", "--recompute", "--schedule", "--virtual-stages",
        "--stage-layers", "--pipeline", "--fp8", "--fused", "--unfused-loss", "--half-gradients",
        "--precision", "--overlap", "--context", "--dispatcher"})
    settings->excludes(said);
  std::vector<const CLI::Option*> added = {
      settings, add_value(command, "--ignore-setting", "GLOB", ignored_,
                          "Passes over a setting that is not understood; may be repeated")
                    ->allow_extra_args(false)};
  // The --gpus of `run` are those that it runs on.
  if (command.get_name() == "run") return added;
  const char* const help =
      command.get_name() == "search" ? "How many GPUs there are" : "How many GPUs the job of --settings has";
  added.push_back(
      add_value(command, "--gpus", "N", gpus_, help)->transform(count_between(1, limits::kRanks)));
  return added;
}

std::optional<Trainer> TrainerFlags::trainer(const std::string& target) const {
  return has_settings() ? settings(target)->trainer() : trainer_named(target);
}

io::SettingsFile* TrainerFlags::settings(const std::string& target) const {
  if (!has_settings()) return nullptr;
  if (!target.empty() && !trainer_named(target))
    throw InputError("--settings are torchtitan's or Megatron's, so leave --target {} out", target);
  return file_ ? &*file_ : &file_.emplace(settings_, trainer_named(target), gpus_);
}

}  // namespace dtplan::app
