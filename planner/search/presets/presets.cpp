#include "planner/search/presets/presets.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "planner/base/log.h"
#include "planner/base/text.h"

namespace dtplan {

std::span<const Preset> presets(bool with_experts) {
  using enum Preset::Over;
  // clang-format off
  static const auto kDense = std::to_array<Preset>({
      // name       parameters gradients  state      tensor axis
      {"ddp",       none,      none,      none,      false},
      {"zero1",     none,      none,      all,       false},
      {"zero2",     none,      all,       all,       false},
      {"fsdp",      all,       all,       all,       false},
      {"hzero1",    none,      none,      innermost, false},
      {"hsdp",      innermost, innermost, innermost, false},
      {"tp",        none,      none,      none,      true},
      {"zero1+tp",  none,      none,      all,       true},
      {"zero2+tp",  none,      all,       all,       true},
      {"fsdp+tp",   all,       all,       all,       true},
      {"hzero1+tp", none,      none,      innermost, true},
      {"hsdp+tp",   innermost, innermost, innermost, true},
  });
  // clang-format on
  static const std::vector<Preset> every = [] {
    std::vector<Preset> list(kDense.begin(), kDense.end());
    for (Preset preset : kDense) {
      preset.name += "+ep";
      preset.has_expert_axis = true;
      list.push_back(std::move(preset));
    }
    return list;
  }();
  return std::span(every).first(with_experts ? every.size() : kDense.size());
}

AxisSet working_axes(const Mesh& mesh) {
  AxisSet axes = 0;
  for (int axis = 0; axis < mesh.axis_count(); ++axis) axes |= mesh.size(axis) > 1 ? axis_bit(axis) : 0;
  return axes;
}

const Preset* find_preset(std::string_view name) {
  const auto found = std::ranges::find(presets(true), name, &Preset::name);
  return found == presets(true).end() ? nullptr : &*found;
}

const Preset& preset_named(std::string_view name) {
  if (const Preset* preset = find_preset(name)) return *preset;
  std::vector<std::string> names;
  for (const Preset& preset : presets()) names.emplace_back(preset.name);
  throw InputError(
      "'{}' is not a strategy; use auto, eager, random, or one of these, which may end in +ep: {}", name,
      join(names, ", "));
}

PresetAxes Preset::on(const Mesh& mesh) const {
  const int last = mesh.axis_count() - 1;
  const auto named = [&](std::string_view wanted, int otherwise) {
    const auto found =
        std::ranges::find(mesh.axes(), wanted, [](const MeshAxis& axis) { return lowercase(axis.name); });
    return found == mesh.axes().end() ? otherwise : static_cast<int>(found - mesh.axes().begin());
  };
  const int tensor_axis = has_tensor_axis ? named("tp", last > 0 || is_pure_tp() ? last : kNone) : kNone;
  const AxisSet data = (axis_bit(last + 1) - 1) & ~(tensor_axis == kNone ? 0 : axis_bit(tensor_axis));
  const int replicas = named("dp_replicate", kNone);
  const std::array<AxisSet, 3> axes = {
      0, replicas == kNone ? std::bit_floor(data) : data & ~axis_bit(replicas), data};  // By Over.
  return {data,
          axes[parameters],
          tensor_axis,
          axes[gradients],
          axes[optimizer_state],
          has_expert_axis ? named("ep", last) : kNone};
}

std::string usual_strategy_name(std::string_view typed) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kAliases = {
      {{"dp", "ddp"},
       {"zero0", "ddp"},
       {"noshard", "ddp"},
       {"shardgradop", "zero2"},
       {"zero3", "fsdp"},
       {"fsdp1", "fsdp"},
       {"fsdp2", "fsdp"},
       {"fullshard", "fsdp"},
       {"hybridshard", "hsdp"}}};
  std::string text = lowercase(typed);
  std::ranges::replace(text, ',', '+');
  std::erase_if(text, [](char letter) { return letter == '-' || letter == '_' || letter == ' '; });

  std::vector<std::string> parts;
  bool has_tp = false, has_ep = false;
  for (std::string_view part : split(text, '+')) {
    if (part == "ep" && !std::exchange(has_ep, true)) continue;
    if (!has_tp && (part.starts_with("tp") || part.ends_with("tp"))) {
      has_tp = true;
      part = part.substr(part.starts_with("tp") ? 2 : 0, part.size() - 2);
      if (part.empty()) continue;
    }
    const auto* const alias = std::ranges::find(kAliases, part, [](const auto& pair) { return pair.first; });
    parts.emplace_back(alias == kAliases.end() ? part : alias->second);
  }
  if (has_tp) {
    std::erase(parts, "ddp");
    parts.emplace_back("tp");
  }
  if (has_ep && parts.empty()) parts.emplace_back("ddp");
  if (has_ep) parts.emplace_back("ep");
  return join(parts, "+");
}

void warn_of_misfit(const std::string& strategy, const Graph& graph, const Mesh& mesh) {
  const Preset* preset = find_preset(strategy);
  if (preset == nullptr) return;
  if (const int axes = preset->axes_needed(); mesh.axis_count() < axes && !preset->is_pure_tp()) {
    const auto same =
        std::ranges::find(presets(true), preset->on(mesh), [&](const Preset& one) { return one.on(mesh); });
    logging::warn("{} needs {} mesh axes; on {} it is plain {}", strategy, axes == 2 ? "two" : "three",
                  to_string(mesh), same->name);
  }
  if (std::ranges::count(graph.inputs, InputKind::parameter, &GraphInput::kind) == 0)
    logging::warn(R"(no input has "kind": "parameter", so {} treats them all as batches)", strategy);
}

}  // namespace dtplan
