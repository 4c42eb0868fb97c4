#include "app/flags/framework_flags.h"

#include "app/flags/flag_values.h"
#include "planner/base/error.h"
#include "planner/base/text.h"
#include "planner/cost/hardware/presets.h"

namespace dtplan::app {

std::vector<const CLI::Option*> FrameworkFlags::add_to(CLI::App& command) {
  const std::vector<std::string> libraries(kAttentionLibraryNames.begin(), kAttentionLibraryNames.end());
  return {
      add_value(command, "--framework", "NAME", name_,
                "Prices the step as this trainer runs it; by default, as the target does")
          ->transform(CLI::IsMember(framework_names(), CLI::ignore_case)),
      add_value(command, "--attention", "NAME", attention_,
                "The library of attention kernels; by default the framework's")
          ->transform(CLI::IsMember(libraries, CLI::ignore_case)),
      add_value(command, "--overlap", "LIST", overlap_,
                "What the trainer also hides behind compute, as updates,experts; no-matmuls takes one away"),
      command.add_flag("--clip-gradients", clips_gradients_, "Counts the clipping of the gradients' norm"),
      command.add_flag("--tf32", uses_tf32_, "Prices float32 matmuls on tensor cores")};
}

void FrameworkFlags::apply(Cluster& cluster, bool is_for_pytorch) const {
  Framework& framework = cluster.framework;
  if (!name_.empty()) {
    set_framework(name_, cluster);
  } else if (is_for_pytorch && framework == Framework{} && cluster.host.op_us == 0 &&
             cluster.host.collective_us == 0) {
    set_framework("torch", cluster);
  }
  if (!attention_.empty())
    framework.attention = static_cast<AttentionLibrary>(
        std::ranges::find(kAttentionLibraryNames, attention_) - kAttentionLibraryNames.begin());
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
