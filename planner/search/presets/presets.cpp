#include "planner/search/presets/presets.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <bit>

#include "planner/base/text.h"

namespace dtplan {

const std::vector<std::string>& layout_names() {
  static const std::vector<std::string> names = {"ddp",      "zero1",   "zero2",     "fsdp",
                                                 "hzero1",   "hsdp",    "tp",        "zero1+tp",
                                                 "zero2+tp", "fsdp+tp", "hzero1+tp", "hsdp+tp"};
  return names;
}

Layout layout_named(std::string_view name, const Mesh& mesh) {
  if (std::ranges::count(layout_names(), name) == 0) {
    throw InputError("'{}' is not a strategy; use auto, eager, random, {}", name, join(layout_names(), ", "));
  }
  const int last = mesh.axis_count() - 1;
  const auto named_tp =
      std::ranges::find(mesh.axes(), "tp", [](const MeshAxis& axis) { return lowercase(axis.name); });
  Layout layout{axis_bit(last + 1) - 1};
  if (name.ends_with("tp") && named_tp != mesh.axes().end()) {
    layout.tensor_axis = static_cast<int>(named_tp - mesh.axes().begin());
  } else if (name == "tp" || (name.ends_with("+tp") && last > 0)) {
    layout.tensor_axis = last;
  }
  if (layout.tensor_axis != kNone) layout.data_axes &= ~axis_bit(layout.tensor_axis);
  if (name.starts_with("fsdp")) layout.sharding_axes = layout.data_axes;
  const AxisSet innermost = std::bit_floor(layout.data_axes);
  if (name.starts_with("hsdp")) layout.sharding_axes = innermost;
  layout.gradient_axes = name.starts_with("zero2") ? layout.data_axes : layout.sharding_axes;
  layout.state_axes = name.starts_with("zero1") ? layout.data_axes : layout.gradient_axes;
  if (name.starts_with("hzero1")) layout.state_axes = innermost;
  return layout;
}

int axes_needed(std::string_view name) {
  return 1 + (name.starts_with('h') ? 1 : 0) + (name.ends_with("tp") ? 1 : 0);
}

void warn_of_misfit(const std::string& strategy, const Graph& graph, const Mesh& mesh) {
  if (std::ranges::count(layout_names(), strategy) == 0) return;
  if (const int axes = axes_needed(strategy); mesh.axis_count() < axes && strategy != "tp") {
    const auto same = std::ranges::find(layout_names(), layout_named(strategy, mesh),
                                        [&](const std::string& name) { return layout_named(name, mesh); });
    spdlog::warn("{} needs {} mesh axes; on {} it is plain {}", strategy, axes == 2 ? "two" : "three",
                 to_string(mesh), *same);
  }
  if (std::ranges::count(graph.inputs, InputKind::parameter, &GraphInput::kind) == 0)
    spdlog::warn(R"(no input has "kind": "parameter", so {} treats them all as batches)", strategy);
}

}  // namespace dtplan
