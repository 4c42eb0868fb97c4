#pragma once

#include <span>

#include "planner/ir/graph.h"
#include "planner/sharding/mesh.h"

namespace dtplan {

/// A preset on one mesh, as a role for each axis.
struct PresetAxes {
  AxisSet data_axes = 0;      ///< These split the batch.
  AxisSet sharding_axes = 0;  ///< Those of them that also split each parameter between its uses.
  int tensor_axis = kNone;
  AxisSet gradient_axes = 0;  ///< Those that split the sums of gradients: the sharding axes, or more.
  AxisSet state_axes = 0;     ///< Those that split the optimizer's state: the gradient axes, or more.
  /// Splits the experts, whatever it does for other layers. For them, every other axis splits the tokens.
  int expert_axis = kNone;

  bool operator==(const PresetAxes&) const = default;
};

/// A hand-written strategy, in ZeRO's terms: which of the data axes shard each kind of state.
struct Preset {
  enum Over : uint8_t { none, innermost, all };

  std::string name;
  Over parameters, gradients, optimizer_state;
  bool has_tensor_axis;
  bool has_expert_axis = false;  ///< The one named ep, else the last.

  /// How many mesh axes it needs to be all that its name says.
  int axes_needed() const { return 1 + (optimizer_state == innermost ? 1 : 0) + (has_tensor_axis ? 1 : 0); }
  /// Whether it is tensor parallelism alone, which needs no data axis.
  bool is_pure_tp() const { return has_tensor_axis && optimizer_state == none; }
  /// The tensor-parallel axis is the one named tp, else the last, and every other is a data axis. On a mesh
  /// with too few axes, a preset loses what it has no axis for. If an axis is named dp_replicate, "innermost"
  /// means all the other data axes.
  PresetAxes on(const Mesh& mesh) const;
};

/// The axes of more than one rank.
AxisSet working_axes(const Mesh& mesh);

/// Those with +ep come last, and only `with_experts`.
std::span<const Preset> presets(bool with_experts = false);
/// Null for "auto", "eager", "random" and any other name.
const Preset* find_preset(std::string_view name);
/// Throws if there is none.
const Preset& preset_named(std::string_view name);

/// The usual name of a strategy as people type it: "fsdp+tp" for "TP+ZeRO-3".
std::string usual_strategy_name(std::string_view typed);

/// Says so if a strategy cannot mean on this graph or mesh what its name promises.
void warn_of_misfit(const std::string& strategy, const Graph& graph, const Mesh& mesh);

}  // namespace dtplan
