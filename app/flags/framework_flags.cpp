#include "app/flags/framework_flags.h"

#include "app/flags/flag_values.h"
#include "planner/base/error.h"
#include "planner/base/text.h"
#include "planner/cost/hardware/presets.h"

namespace dtplan::app {

namespace {

template <class Choice, size_t Count>
void choose(const std::string& name, const std::array<std::string_view, Count>& names, Choice& choice) {
  if (!name.empty()) choice = static_cast<Choice>(std::ranges::find(names, name) - names.begin());
}

}  // namespace

std::vector<const CLI::Option*> FrameworkFlags::add_to(CLI::App& command) {
  const auto add = [&](const char* flag, std::string& value, const auto& names, const char* help) {
    return add_value(command, flag, "NAME", value, help)
        ->transform(CLI::IsMember(std::vector<std::string>(names.begin(), names.end()), CLI::ignore_case));
  };
  return {
      add("--framework", name_, framework_names(),
          "Prices the step as this trainer runs it; by default, as the target does"),
      add("--attention", attention_, kAttentionLibraryNames,
          "The library of attention kernels; by default the framework's"),
      add("--context", context_, kContextNames,
          "How attention runs on a split sequence; by default the framework's"),
      add("--dispatcher", dispatcher_, kDispatcherNames,
          "How tokens reach their experts; by default the framework's"),
      add_value(command, "--overlap", "LIST", overlap_,
                "What the trainer also hides behind compute, as updates,experts; no-matmuls takes one away"),
      command.add_flag("--clip-gradients", clips_gradients_, "Counts the clipping of the gradients' norm"),
      command.add_flag("--tf32", uses_tf32_, "Prices float32 matmuls on tensor cores")};
}

void FrameworkFlags::apply(Cluster& cluster, bool is_for_pytorch) const {
  Framework& framework = cluster.framework;
  if (!name_.empty()) {
    set_framework(name_, cluster);
  } else if (is_for_pytorch && framework == Framework{}) {
    const Host given = cluster.host;
    set_framework("torch", cluster);
    if (given.op_us > 0) cluster.host.op_us = given.op_us;
    if (given.collective_us > 0) cluster.host.collective_us = given.collective_us;
  }
  choose(attention_, kAttentionLibraryNames, framework.attention);
  choose(context_, kContextNames, framework.context);
  choose(dispatcher_, kDispatcherNames, framework.dispatcher);
  framework.uses_tf32 = framework.uses_tf32 || uses_tf32_;
  framework.clips_gradients = framework.clips_gradients || clips_gradients_;
  const std::string list = lowercase(overlap_);
  for (const std::string_view item : split(list, ',')) {
    const bool is_off = item.starts_with("no-");
    const auto* const found = std::ranges::find(kOverlapNames, item.substr(is_off ? 3 : 0));
    if (found == kOverlapNames.end()) {
      const std::vector<std::string> names(kOverlapNames.begin(), kOverlapNames.end());
      throw InputError("--overlap: '{}' is not one of {}, nor one of them after no-{}", item,
                       join(names, ", "), did_you_mean(std::string(item), names));
    }
    framework.overlaps[found - kOverlapNames.begin()] = !is_off;
  }
}

}  // namespace dtplan::app
