#include "planner/problem/placement_options.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>
#include <unordered_set>

#include "planner/base/cancellation.h"
#include "planner/base/combinations.h"

namespace dtplan {
namespace {

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

auto sort_key(const AxisPlacement& entry) {
  return std::tuple(entry.kind, entry.sub_dim.dim, -entry.sub_dim.period, entry.sub_dim.unit,
                    entry.reduction.kind, entry.reduction.order, entry.coordinate);
}

void append_entries(std::vector<double>& key, const std::vector<AxisPlacement>& entries) {
  key.push_back(count(entries));
  for (const AxisPlacement& entry : entries) {
    std::apply([&](auto... fields) { (key.push_back(static_cast<double>(fields)), ...); }, sort_key(entry));
  }
}

/// Later rows of causal attention see more keys. Dealt out in k stripes each, the busiest of n ranks has
/// 1 + (n - 1) / kn times the mean work, and not nearly twice (Brandon et al., 2023).
void add_stripes(const Graph& graph, const OpOrder& op_order, SplitCatalog& catalog,
                 CutPropagation& propagation) {
  // 16 stripes leave under 7% of imbalance. On fewer rows their kernels would be small, attention is a small
  // part of the step, and one more cut slows the search.
  constexpr int64_t kStripes = 16, kLeastRows = 16384;
  for (int node = 0; node < count(graph.nodes); ++node) {
    const Body& body = graph.nodes[node].body();
    if (!op_order.is_live(node) || !body.causal_rows || body.window > 0 || body.chunk > 0) continue;
    const auto [value, dim] = *body.causal_rows;
    const int64_t rows = body.equations[value].type.shape[dim];
    if (rows >= kLeastRows && rows % kStripes == 0)
      propagation.add_split(node, catalog.of(node).sharding(value, {dim, rows / kStripes, 1}));
  }
}

}  // namespace

PlacementOptions::PlacementOptions(const Graph& graph, const Pins& pins, const Mesh& mesh,
                                   const OpOrder& op_order, SplitCatalog& catalog, AxisGroups groups,
                                   bool offers_stripes)
    : graph_(graph),
      mesh_(mesh),
      catalog_(catalog),
      groups_(std::move(groups)),
      options_(graph.tensors.size()),
      splits_(graph.nodes.size()) {
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    const auto own = std::ranges::find_if(groups_, [&](AxisSet group) { return has_axis(group, axis); });
    group_of_axis_.push_back(static_cast<int>(own - groups_.begin()));
    if (own == groups_.end()) groups_.push_back(axis_bit(axis));
  }
  CutPropagation propagation(graph, op_order, catalog);
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    const Shape& shape = graph.tensors[tensor].type.shape;
    for (int dim = 0; dim < count(shape); ++dim) {
      if (shape[dim] > 1) propagation.add_cut(tensor, SubDim::whole(shape, dim));
    }
  }
  add_pins(pins, propagation);
  for (int node = 0; node < count(graph.nodes); ++node) {
    if (!op_order.is_live(node)) continue;
    for (const int split : catalog.of(node).of_whole_dims()) propagation.add_split(node, split);
  }
  if (offers_stripes) add_stripes(graph, op_order, catalog, propagation);
  propagation.spread();

  for (int node = 0; node < count(graph.nodes); ++node) {
    if (!op_order.is_live(node)) continue;
    splits_[node] = propagation.splits(node);
    add_partial_splits(node);
    add_submesh_splits(node);
    add_once(splits_[node], OperationSplits::kReplicated);
    std::ranges::sort(splits_[node]);
  }
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    for (const SubDim& cut : propagation.cuts(tensor))
      options_[tensor].along_axis.push_back(AxisPlacement::sharded(cut));
    std::ranges::sort(options_[tensor].along_axis, {}, sort_key);
  }
  narrow_if_too_large(op_order, offers_stripes);
}

void PlacementOptions::add_pins(const Pins& pins, CutPropagation& propagation) {
  const auto add_pin = [&](TensorId tensor, const Placement& pin) {
    add_once(options_[tensor].pinned, pin);
    for (int axis = 0; axis < count(pin); ++axis) {
      if (pin[axis].is_single()) add_once(submeshes_, {axis, pin[axis].coordinate});
    }
    for (const AxisPlacement& entry : as_plain(pin, graph_.tensors[tensor].type.shape, mesh_).value_or(pin)) {
      if (entry.is_shard()) propagation.add_cut(tensor, entry.sub_dim);
      if (entry.is_partial() || entry.is_single()) add_once(options_[tensor].along_axis, entry);
    }
  };
  for (const auto& [tensor, pin] : pins.tensors) add_pin(tensor, pin);
  for (int index = 0; index < count(graph_.outputs); ++index) {
    const GraphOutput& output = graph_.outputs[index];
    if (pins.outputs.contains(index)) {
      add_pin(output.tensor, pins.outputs.at(index));
    } else if (output.placed_like() != kNone &&
               pins.tensors.contains(graph_.inputs[output.placed_like()].tensor)) {
      add_pin(output.tensor, pins.tensors.at(graph_.inputs[output.placed_like()].tensor));
    }
  }
}

/// An op is offered partial inputs only of the kinds that something upstream can produce.
void PlacementOptions::add_partial_splits(int node) {
  const Node& op = graph_.nodes[node];
  const Body& body = op.body();
  OperationSplits& known = catalog_.of(node);
  std::vector<AxisPlacement> kinds;
  for (const TensorId input : op.inputs) {
    for (const AxisPlacement& option : options_[input].along_axis) {
      if (option.is_partial()) add_once(kinds, option);
    }
  }
  for (const AxisPlacement& kind : kinds) {
    std::vector<int> slots;
    for (int slot = 0; slot < body.input_count(); ++slot) {
      if (body.reads[slot] && std::ranges::count(options_[op.inputs[slot]].along_axis, kind) > 0)
        slots.push_back(slot);
    }
    for (const int split : known.carrying_some_of(slots, kind.reduction)) splits_[node].push_back(split);
  }
  for (const int split : splits_[node]) {
    for (int index = 0; index < count(op.outputs); ++index) {
      const AxisPlacement held = known[split].values[body.results[index]].held();
      if (held.is_partial()) add_once(options_[op.outputs[index]].along_axis, held);
    }
  }
}

/// An op that reads a tensor on a submesh may run there, with its other operands brought to it.
void PlacementOptions::add_submesh_splits(int node) {
  const Node& op = graph_.nodes[node];
  for (const auto& submesh : submeshes_) {
    const AxisPlacement option = AxisPlacement::only_at(submesh.second);
    if (std::ranges::none_of(op.inputs, [&](TensorId input) {
          return std::ranges::count(options_[input].along_axis, option) > 0;
        }))
      continue;
    add_once(splits_[node], catalog_.of(node).only_at(submesh.second));
    for_each_operand(op, [&](TensorId tensor, int) { add_once(options_[tensor].along_axis, option); });
  }
}

void PlacementOptions::narrow_if_too_large(const OpOrder& op_order, bool offers_stripes) {
  // The search's time and memory grow with a tensor's placements. This leaves most meshes of four axes whole,
  // and narrows most of five.
  constexpr double kMaxPlacements = 3e4;
  const auto working_axes =
      std::ranges::count_if(groups_, [&](AxisSet group) { return mesh_.group_size(group) > 1; });
  size_t max_options = 1;
  for (const Options& options : options_) max_options = std::max(max_options, options.along_axis.size());
  is_narrowed_ = working_axes > 2 && std::pow(max_options, working_axes) > kMaxPlacements;
  if (!is_narrowed_) return;

  CutPropagation propagation(graph_, op_order, catalog_);
  for (const bool is_batch : {true, false}) {
    for (const GraphInput& input : graph_.inputs) {
      const Shape& shape = graph_.tensors[input.tensor].type.shape;
      for (int dim = 0; dim < count(shape) && input.kind == InputKind::input; ++dim) {
        if (shape[dim] > 1 && (dim == 0) == is_batch)
          propagation.add_cut(input.tensor, SubDim::whole(shape, dim));
      }
    }
    if (offers_stripes && !is_batch) add_stripes(graph_, op_order, catalog_, propagation);
    propagation.spread();
    for (TensorId tensor = 0; tensor < count(options_) && is_batch; ++tensor)
      options_[tensor].carries_batch = !propagation.cuts(tensor).empty();
  }
  for (TensorId tensor = 0; tensor < count(options_); ++tensor) {
    for (const SubDim& cut : propagation.cuts(tensor))
      options_[tensor].from_inputs.push_back(AxisPlacement::sharded(cut));
    std::ranges::sort(options_[tensor].from_inputs, {}, sort_key);
  }
}

bool PlacementOptions::offers(TensorId tensor, AxisSet axes, const AxisPlacement& option) const {
  for (; axes != 0; axes &= axes - 1) {
    if (!offers_along(tensor, std::countr_zero(axes), option)) return false;
  }
  return true;
}

bool PlacementOptions::offers_along(TensorId tensor, int axis, const AxisPlacement& option) const {
  if (option.is_replicate()) return true;
  if (option.is_single()) return std::ranges::count(submeshes_, std::pair(axis, option.coordinate)) > 0;
  const SubDim& cut = option.sub_dim;
  if (graph_.tensors[tensor].type.is_ragged() && (!option.is_shard() || cut.dim != 0)) return false;
  const bool is_inner = option.is_shard() && cut.period != graph_.tensors[tensor].type.shape[cut.dim];
  // An inner part of a dim is offered only to an axis that it can fill.
  if (mesh_.size(axis) == 1 || (is_inner && cut.size() < mesh_.size(axis))) return false;
  const Options& options = options_[tensor];
  if (!is_narrowed_ || std::ranges::count(options.from_inputs, option) > 0) return true;
  return !is_inner && (!options.carries_batch || axis >= mesh_.axis_count() - 2);
}

std::vector<Placement> PlacementOptions::placements(TensorId tensor) const {
  std::vector<std::vector<AxisPlacement>> per_group(groups_.size());
  for (int group = 0; group < count(groups_); ++group) {
    for (const AxisPlacement& option : options_[tensor].along_axis) {
      if (offers(tensor, groups_[group], option)) per_group[group].push_back(option);
    }
  }
  std::vector<Placement> placements;
  std::unordered_set<Placement, Hash> seen;
  Placement picked;
  for_each_combination(per_group, [&](const Placement& by_group) {
    throw_if_cancelled();
    spread_over_axes(by_group, picked);
    std::optional<Placement> placement = canonical(picked, mesh_);
    if (!placement) return;
    for (int axis = 0; axis < count(picked); ++axis) {
      // The outer axes have used the cut up, and this one would only idle ranks.
      if (picked[axis].sub_dim.size() > 1 && (*placement)[axis].sub_dim.size() == 1) return;
    }
    if (seen.insert(*placement).second) placements.push_back(std::move(*placement));
  });
  for (const Placement& pin : options_[tensor].pinned) {
    if (seen.insert(pin).second) placements.push_back(pin);
  }
  return placements;
}

void PlacementOptions::append_key(TensorId tensor, std::vector<double>& key) const {
  const Options& options = options_[tensor];
  key.push_back(options.carries_batch ? 1 : 0);
  append_entries(key, options.along_axis);
  append_entries(key, options.from_inputs);
  for (const Placement& pin : options.pinned) append_entries(key, pin);
}

}  // namespace dtplan
