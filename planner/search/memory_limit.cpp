#include "planner/search/memory_limit.h"

#include <algorithm>

#include "planner/base/text.h"
#include "planner/plan/device_memory.h"
#include "planner/search/presets/presets.h"

namespace dtplan {
namespace {

bool is_users(const PlanOptions& options) {
  return options.is_for_pytorch || options.cluster.framework.is_annotated;
}
bool is_outside(const PlanOptions& options) { return is_users(options) || options.is_optimizer_outside; }

}  // namespace

RecipeOptions recipes_in_step(const PlanOptions& options) {
  RecipeOptions recipes = options.recipes;
  if (is_outside(options)) recipes.optimizer = Optimizer::none;
  return recipes;
}

std::optional<OutsideState> outside_state(const Graph& graph, const Mesh& mesh, const PlanOptions& options) {
  if (!is_outside(options) || options.recipes.optimizer != Optimizer::adamw || trained_inputs(graph).empty())
    return std::nullopt;
  // PyTorch's and Optax's AdamW keep two tensors like each parameter, whatever the strategy.
  if (is_users(options)) return OutsideState{false};
  OutsideState state{options.recipes.is_mixed};
  if (const Preset* preset = find_preset(options.strategy);
      preset != nullptr && !options.cluster.framework.follows_plan_in(Overlap::updates)) {
    const PresetAxes axes = preset->on(mesh);
    state.split_axes = axes.state_axes & ~axes.sharding_axes;
  }
  return state;
}

std::optional<int64_t> tensor_limit(const PlanOptions& options, int64_t nccl) {
  return options.fits_gpu ? room_for_tensors(options.cluster, nccl) : options.memory_limit;
}

std::optional<int64_t> expected_limit(const PlanOptions& options, const Mesh& mesh) {
  std::vector<Move> collectives;
  AxisSet run = 0;
  for (int axis = mesh.axis_count() - 1; axis >= 0; --axis) {
    if (mesh.size(axis) == 1) continue;
    run |= axis_bit(axis);
    collectives.insert(collectives.end(),
                       {{MoveKind::all_reduce, axis_bit(axis)}, {MoveKind::all_reduce, run}});
    if (lowercase(mesh.axes()[axis].name) == "ep")
      collectives.push_back({MoveKind::all_to_all, axis_bit(axis)});
  }
  return tensor_limit(options, nccl_bytes(collectives, mesh, options.cluster));
}

}  // namespace dtplan
