#include "planner/io/trainers/launch_settings.h"

#include <algorithm>

#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/io/text/escapes.h"
#include "planner/plan/throughput.h"

namespace dtplan::io {
namespace {

const TrainerFormat& format_of(Trainer trainer) {
  return trainer == Trainer::torchtitan ? torchtitan_format() : megatron_format();
}

}  // namespace

void LaunchSettings::add(const std::string& key, std::vector<std::string> values, int line,
                         bool is_doubtful) {
  const auto known = entries_.find(key);
  if (known != entries_.end() && known->second.values == values && is_doubtful) return;
  entries_[key] = {std::move(values), line, is_doubtful};
}

bool LaunchSettings::has(const std::string& key) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return false;
  if (found->second.is_doubtful)
    fail(key, "it depends on a condition that the file does not settle; set that, or write the flag out");
  return found->second.is_read = true;
}

void LaunchSettings::approximate(const std::string& key, std::string_view how) {
  logging::warn("{}: {}", key, how);
}

std::vector<std::string> LaunchSettings::words(const std::string& key) {
  if (!has(key)) return {};
  for (const std::string& value : entries_[key].values) {
    if (value.find_first_of("$`") != std::string::npos)
      fail(key, fmt::format("the file does not say what {} is; write the value out", value));
  }
  return entries_[key].values;
}

std::string LaunchSettings::word(const std::string& key, std::string_view otherwise) {
  if (!has(key)) return std::string(otherwise);
  const std::vector<std::string> given = words(key);
  if (given.size() != 1) fail(key, "give it one value");
  return given[0];
}

int64_t LaunchSettings::number(const std::string& key, int64_t otherwise, int64_t least) {
  constexpr int64_t kMost = 1 << 28;
  if (!has(key)) return otherwise;
  const std::optional<int64_t> given = parse_integer(word(key, ""));
  if (!given || *given < least || *given > kMost)
    fail(key, fmt::format("'{}' is not a whole number from {} to {}", word(key, ""), least, kMost));
  return *given;
}

size_t LaunchSettings::choice(const std::string& key, const std::vector<std::string>& names,
                              size_t otherwise) {
  if (!has(key)) return otherwise;
  const auto found = std::ranges::find(names, lowercase(word(key, "")),
                                       [](const std::string& name) { return lowercase(name); });
  if (found == names.end())
    fail(key, fmt::format("dtplan prices {}, and not '{}'", join(names, " or "), word(key, "")));
  return found - names.begin();
}

void LaunchSettings::fail(const std::string& key, const std::string& cause) const {
  const auto found = entries_.find(key);
  throw InputError("{}{}: {}", found == entries_.end() ? "" : fmt::format("line {}: ", found->second.line),
                   key, cause);
}

void LaunchSettings::refuse_unread(const std::vector<std::string>& harmless) const {
  std::vector<std::string> unread;
  for (const auto& [key, entry] : entries_) {
    const std::string_view name = std::string_view(key).substr(key.starts_with("--") ? 2 : 0);
    const auto matches = [&, &key = key](const std::string& glob) {
      return glob_matches(glob, name) || glob_matches(glob, key);
    };
    if (!entry.is_read && std::ranges::none_of(harmless, matches))
      unread.push_back(fmt::format("{} (line {})", key, entry.line));
  }
  if (!unread.empty())
    throw InputError(
        "dtplan does not know what these cost: {}. To price the job without one, give --ignore-setting NAME",
        join(unread, ", "));
}

int remaining_ranks(int gpus, int64_t others) {
  if (gpus == 0) throw InputError("it does not say how many GPUs the job has; give --gpus");
  if (gpus % others != 0)
    throw InputError("its degrees multiply to {}, which does not divide {} GPUs", others, gpus);
  return static_cast<int>(gpus / others);
}

SettingsFile::SettingsFile(Path path, std::optional<Trainer> trainer, int gpus)
    : path_(std::move(path)),
      trainer_(trainer.value_or(lowercase(path_.extension().string()) == ".toml" ? Trainer::torchtitan
                                                                                 : Trainer::megatron)) {
  in_file(path_, [&] {
    const std::string text = read_text(path_);
    if (trim(text).empty()) throw InputError("the file is empty; check how it was made");
    settings_ = format_of(trainer_).parse(text);
    launch_ = format_of(trainer_).read_launch(settings_, gpus);
    const int64_t at_once = launch_.microbatch * launch_.degrees.data();
    if (gpus != 0 && launch_.degrees.gpus() != gpus)
      throw InputError("its degrees multiply to {} GPUs, not {}", launch_.degrees.gpus(), gpus);
    if (launch_.batch % at_once != 0 || launch_.batch / at_once > kMaxMicrobatches)
      throw InputError("its batch of {} is not 1 to {} micro-batches of {} samples on each of {} ranks",
                       launch_.batch, kMaxMicrobatches, launch_.microbatch, launch_.degrees.data());
  });
}

TrainerLayout SettingsFile::layout(const DecoderFacts& facts, const PlanOptions& options,
                                   std::vector<std::string> ignored) {
  return in_file(path_, [&] {
    if (facts.batch != launch_.batch || facts.length != launch_.length)
      throw InputError("its step is {} x {} tokens, and the graph's {} x {}; leave --batch and --seq out",
                       launch_.batch, launch_.length, facts.batch, facts.length);
    TrainerLayout layout{trainer_, launch_.degrees, Sharding::none, options.recipes,
                         options.cluster.framework};
    layout.recipe.microbatches =
        static_cast<int>(launch_.batch / launch_.microbatch / launch_.degrees.data());
    layout.recipe.balances_microbatches = facts.experts > 0;
    const TrainerFormat& format = format_of(trainer_);
    format.read_layout(settings_, facts, layout);
    for (const std::string_view glob : split(format.harmless, ' ')) ignored.emplace_back(glob);
    settings_.refuse_unread(ignored);
    if (const std::string obstacle = layout.obstacle(facts); !obstacle.empty())
      throw InputError("this is no layout that dtplan prices for {}: {}", to_string(trainer_), obstacle);
    return layout;
  });
}

std::string settings_text(const Plan& plan, Trainer trainer) {
  const TrainerLayout layout = layout_of(plan, trainer);
  if (trainer == Trainer::torchtitan && layout.framework.attention != AttentionLibrary::cudnn)
    throw Rejection("it has no setting for the library of attention, and takes cuDNN's");
  const Throughput rates = throughput(plan);
  const std::vector<std::string> comments = {
      fmt::format("For {}, on {} x {}.", format_of(trainer).release, plan.mesh.gpu_count(),
                  plan.cluster.gpu.name),
      fmt::format("Predicted step time: {} ({:.0f} tokens a second a GPU; MFU {:.1f}%).",
                  format_time(plan.summary.step_time), rates.per_second_per_gpu, 100 * rates.mfu),
      fmt::format("Predicted memory: {} of tensors, and {} of the GPU's {} in all.",
                  format_bytes(plan.summary.peak_memory_bytes),
                  format_bytes(plan.summary.device_memory_bytes()),
                  format_bytes(plan.cluster.gpu.memory_bytes))};
  std::string text;
  for (const std::string& comment : comments) text += "# " + printable(comment) + "\n";
  return text + format_of(trainer).write(layout, DecoderFacts(*plan.step));
}

}  // namespace dtplan::io
