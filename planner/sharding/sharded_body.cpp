#include "planner/sharding/sharded_body.h"

#include <algorithm>

namespace dtplan {
namespace {

bool partials_commute(const Placement& placement) {
  const Reduction* first = nullptr;
  for (const AxisPlacement& entry : placement) {
    if (!entry.is_partial()) continue;
    if (first == nullptr) first = &entry.reduction;
    if (!first->commutes_with(entry.reduction)) return false;
  }
  return true;
}

/// Whether each of `axes` splits all the blocks, or what another has left of them.
bool holds_consecutive_blocks(const Placement& placement, AxisSet axes, int64_t blocks) {
  for (int axis = 0; axis < count(placement); ++axis) {
    const int64_t period = placement[axis].sub_dim.period;
    bool follows = !has_axis(axes, axis) || period == blocks;
    for (int outer = 0; outer < count(placement); ++outer) {
      const SubDim& cut = placement[outer].sub_dim;
      follows = follows || (has_axis(axes, outer) && cut.unit == period && cut.period > period);
    }
    if (!follows) return false;
  }
  return true;
}

/// `demands_along(axis)` lists what that axis's split must meet.
template <class Demands>
std::optional<ShardedBody> meet_demands(const Splitter& splitter, const Mesh& mesh, Demands&& demands_along) {
  std::vector<Split> splits;
  std::vector<const Split*> pointers;
  splits.reserve(mesh.axis_count());
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    std::optional<Split> split = splitter.split(demands_along(axis));
    if (!split) return std::nullopt;
    pointers.push_back(&splits.emplace_back(std::move(*split)));
  }
  return combine_splits(pointers, mesh);
}

}  // namespace

Placement ShardedBody::Entry::held() const {
  Placement placement = made;
  for (int axis = 0; axis < count(placement); ++axis) {
    if (has_axis(reduced_axes, axis)) placement[axis] = {};
  }
  return placement;
}

std::optional<ShardedBody> combine_splits(const std::vector<const Split*>& splits, const Mesh& mesh) {
  ShardedBody sharded{std::vector<ShardedBody::Entry>(splits[0]->values.size())};
  for (size_t value = 0; value < sharded.values.size(); ++value) {
    ShardedBody::Entry& entry = sharded.values[value];
    Placement made(splits.size());
    int64_t blocks = 0;
    for (int axis = 0; axis < count(splits); ++axis) {
      const Split::Entry& along = splits[axis]->values[value];
      made[axis] = along.made;
      if (along.reduced_at_once) entry.reduced_axes |= axis_bit(axis);
      if (along.fills_operands) entry.filled_axes |= axis_bit(axis);
      if (along.routed_blocks > 0 && mesh.size(axis) > 1) entry.routed_axes |= axis_bit(axis);
      blocks = std::max(blocks, along.routed_blocks);
    }
    std::optional<Placement> placement = canonical(std::move(made), mesh);
    if (!placement || !partials_commute(*placement)) return std::nullopt;
    if (blocks > 0 && !holds_consecutive_blocks(*placement, entry.routed_axes, blocks)) return std::nullopt;
    entry.made = std::move(*placement);
  }
  return sharded;
}

Strategy strategy_of(const Body& body, const ShardedBody& sharded) {
  Strategy strategy;
  for (int slot = 0; slot < body.input_count(); ++slot) strategy.inputs.push_back(sharded.values[slot].made);
  for (const int result : body.results) strategy.outputs.push_back(sharded.values[result].held());
  return strategy;
}

std::vector<Demand> demands_of(const Body& body, const Strategy& strategy, int axis) {
  std::vector<Demand> demands;
  for (int slot = 0; slot < body.input_count(); ++slot) {
    if (body.reads[slot]) demands.push_back({slot, strategy.inputs[slot][axis]});
  }
  for (int index = 0; index < count(body.results); ++index) {
    const AxisPlacement& output = strategy.outputs[index][axis];
    if (output.is_shard() || output.is_single()) demands.push_back({body.results[index], output});
  }
  return demands;
}

std::optional<ShardedBody> shard_body(const Splitter& splitter, const Strategy& strategy, const Mesh& mesh) {
  const Body& body = splitter.body();
  std::optional<ShardedBody> sharded =
      meet_demands(splitter, mesh, [&](int axis) { return demands_of(body, strategy, axis); });
  if (!sharded || strategy_of(body, *sharded) != strategy) return std::nullopt;
  return sharded;
}

bool follows_from_operands(const Splitter& splitter, const ShardedBody& sharded, const Mesh& mesh) {
  const bool splits_one_element = std::ranges::any_of(sharded.values, [](const ShardedBody::Entry& value) {
    return std::ranges::any_of(
        value.made, [](const AxisPlacement& entry) { return entry.is_shard() && entry.sub_dim.size() == 1; });
  });
  return !splits_one_element || shard_body(splitter, strategy_of(splitter.body(), sharded), mesh);
}

std::optional<Strategy> view_strategy(const Splitter& splitter, const Placement& input, const Mesh& mesh) {
  const int slot = splitter.body().first_read_slot();
  const std::optional<ShardedBody> sharded = meet_demands(splitter, mesh, [&](int axis) {
    return std::vector<Demand>{{slot, input[axis]}};
  });
  if (!sharded || !follows_from_operands(splitter, *sharded, mesh)) return std::nullopt;
  return strategy_of(splitter.body(), *sharded);
}

}  // namespace dtplan
