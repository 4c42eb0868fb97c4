#include "planner/plan/search_space.h"

#include <algorithm>
#include <tuple>
#include <unordered_set>

#include "planner/base/parallel.h"

namespace dtplan {
namespace {

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

/// An inner part of a dim is offered only to an axis that it can fill.
bool suits_axis(const AxisPlacement& option, const Shape& shape, int axis_size) {
  if (option.is_replicate()) return true;
  const SubDim& cut = option.sub_dim;
  return axis_size > 1 && (option.is_partial() || cut.period == shape[cut.dim] || cut.size() >= axis_size);
}

/// Calls `visit` with each way to pick one item from each list.
template <class T, class Visit>
void for_each_combination(const std::vector<std::vector<T>>& lists, Visit&& visit) {
  std::vector<size_t> position(lists.size());
  std::vector<T> picked(lists.size());
  for (bool more = true; more;) {
    for (size_t list = 0; list < lists.size(); ++list) picked[list] = lists[list][position[list]];
    visit(picked);
    more = false;
    for (size_t list = lists.size(); list-- > 0 && !more;) {
      more = ++position[list] < lists[list].size();
      if (!more) position[list] = 0;
    }
  }
}

/// The sets of slots that are tried as partial together: all of them if few, else each alone and all at once.
std::vector<std::vector<int>> slot_sets(const std::vector<int>& slots) {
  constexpr int kFew = 3;
  std::vector<std::vector<int>> sets;
  if (count(slots) > kFew) {
    for (const int slot : slots) sets.push_back({slot});
    sets.push_back(slots);
    return sets;
  }
  for (int mask = 1; mask < 1 << count(slots); ++mask) {
    std::vector<int>& set = sets.emplace_back();
    for (int bit = 0; bit < count(slots); ++bit) {
      if ((mask >> bit & 1) != 0) set.push_back(slots[bit]);
    }
  }
  return sets;
}

auto sort_key(const AxisPlacement& entry) {
  return std::tuple(entry.kind, entry.sub_dim.dim, -entry.sub_dim.period, entry.sub_dim.unit,
                    entry.reduction.kind, entry.reduction.order);
}

void append_key(std::vector<double>& key, const std::vector<AxisPlacement>& entries) {
  key.push_back(count(entries));
  for (const AxisPlacement& entry : entries) {
    std::apply([&](auto... fields) { (key.push_back(static_cast<double>(fields)), ...); }, sort_key(entry));
  }
}

}  // namespace

SearchSpace::SearchSpace(const Graph& graph, const Pins& pins, const CostModel& costs, int threads)
    : graph_(graph),
      pins_(pins),
      costs_(costs),
      schedule_(graph, pins),
      catalog_(graph),
      splits_(graph.nodes.size()),
      routes_ids_(graph.tensors.size(), kNone),
      strategies_ids_(graph.nodes.size(), kNone) {
  build_route_tables(find_options(), threads);
  build_strategy_sets(threads);
}

std::vector<SearchSpace::Options> SearchSpace::find_options() {
  std::vector<Options> options(graph_.tensors.size(), {{AxisPlacement{}}, {}});
  CutPropagation propagation(graph_, schedule_, catalog_);
  for (TensorId tensor = 0; tensor < count(graph_.tensors); ++tensor) {
    const Shape& shape = graph_.tensors[tensor].type.shape;
    for (int dim = 0; dim < count(shape); ++dim) {
      if (shape[dim] > 1) propagation.add_cut(tensor, SubDim::whole(shape, dim));
    }
  }
  const auto add_pin = [&](TensorId tensor, const Placement& pin) {
    add_once(options[tensor].pinned, pin);
    for (const AxisPlacement& entry :
         as_plain(pin, graph_.tensors[tensor].type.shape, mesh()).value_or(pin)) {
      if (entry.is_shard()) propagation.add_cut(tensor, entry.sub_dim);
      if (entry.is_partial()) add_once(options[tensor].along_axis, entry);
    }
  };
  for (const auto& [tensor, pin] : pins_.tensors) add_pin(tensor, pin);
  for (int index = 0; index < count(graph_.outputs); ++index) {
    const GraphOutput& output = graph_.outputs[index];
    if (pins_.outputs.contains(index)) {
      add_pin(output.tensor, pins_.outputs.at(index));
    } else if (output.gradient_of != kNone &&
               pins_.tensors.contains(graph_.inputs[output.gradient_of].tensor)) {
      add_pin(output.tensor, pins_.tensors.at(graph_.inputs[output.gradient_of].tensor));
    }
  }
  for (int node = 0; node < count(graph_.nodes); ++node) {
    if (!schedule_.is_live(node)) continue;
    for (const int split : catalog_.of(node).of_whole_dims()) propagation.add_split(node, split);
  }
  propagation.spread();

  for (int node = 0; node < count(graph_.nodes); ++node) {
    if (!schedule_.is_live(node)) continue;
    splits_[node] = propagation.splits(node);
    add_partial_splits(node, options);
    add_once(splits_[node], OperationSplits::kReplicated);
    std::ranges::sort(splits_[node]);
  }
  for (TensorId tensor = 0; tensor < count(graph_.tensors); ++tensor) {
    for (const SubDim& cut : propagation.cuts(tensor))
      options[tensor].along_axis.push_back(AxisPlacement::sharded(cut));
    std::ranges::sort(options[tensor].along_axis, {}, sort_key);
  }
  return options;
}

/// An op is offered partial inputs only of the kinds that something upstream can produce.
void SearchSpace::add_partial_splits(int node, std::vector<Options>& options) {
  const Node& op = graph_.nodes[node];
  const Body& body = op.body();
  OperationSplits& known = catalog_.of(node);
  std::vector<AxisPlacement> kinds;
  for (const TensorId input : op.inputs) {
    for (const AxisPlacement& option : options[input].along_axis) {
      if (option.is_partial()) add_once(kinds, option);
    }
  }
  for (const AxisPlacement& kind : kinds) {
    std::vector<int> slots;
    for (int slot = 0; slot < body.input_count(); ++slot) {
      if (body.reads[slot] && std::ranges::count(options[op.inputs[slot]].along_axis, kind) > 0)
        slots.push_back(slot);
    }
    for (const std::vector<int>& set : slot_sets(slots)) {
      if (const int split = known.carrying(set, kind.reduction); split != OperationSplits::kIllegal)
        splits_[node].push_back(split);
    }
  }
  for (const int split : splits_[node]) {
    for (int index = 0; index < count(op.outputs); ++index) {
      const AxisPlacement held = known[split].values[body.results[index]].held();
      if (held.is_partial()) add_once(options[op.outputs[index]].along_axis, held);
    }
  }
}

std::vector<Placement> SearchSpace::placements_of(const Shape& shape, const Options& options) const {
  std::vector<std::vector<AxisPlacement>> per_axis(mesh().axis_count());
  for (int axis = 0; axis < mesh().axis_count(); ++axis) {
    for (const AxisPlacement& option : options.along_axis) {
      if (suits_axis(option, shape, mesh().size(axis))) per_axis[axis].push_back(option);
    }
  }
  std::vector<Placement> placements;
  std::unordered_set<Placement, Hash> seen;
  for_each_combination(per_axis, [&](const Placement& picked) {
    std::optional<Placement> placement = canonical(picked, mesh());
    if (!placement) return;
    for (int axis = 0; axis < count(picked); ++axis) {
      // The outer axes have used the cut up, and this one would only idle ranks.
      if (picked[axis].sub_dim.size() > 1 && (*placement)[axis].sub_dim.size() == 1) return;
    }
    if (seen.insert(*placement).second) placements.push_back(std::move(*placement));
  });
  for (const Placement& pin : options.pinned) {
    if (seen.insert(pin).second) placements.push_back(pin);
  }
  return placements;
}

void SearchSpace::build_route_tables(const std::vector<Options>& options, int threads) {
  std::vector<TensorId> examples;
  HashMap<std::vector<double>, int> ids;
  std::vector<double> key;
  const auto need = [&](TensorId tensor) {
    if (routes_ids_[tensor] != kNone) return;
    const TensorType& type = graph_.tensors[tensor].type;
    key = {static_cast<double>(size_of(type.dtype)), static_cast<double>(type.rank())};
    key.insert(key.end(), type.shape.begin(), type.shape.end());
    append_key(key, options[tensor].along_axis);
    for (const Placement& pin : options[tensor].pinned) append_key(key, pin);
    routes_ids_[tensor] = memoized(ids, key, [&] {
      examples.push_back(tensor);
      return count(examples) - 1;
    });
  };
  for (const GraphInput& input : graph_.inputs) need(input.tensor);
  for (const GraphOutput& output : graph_.outputs) need(output.tensor);
  for (const Schedule::Stage& stage : schedule_.stages()) {
    if (stage.node != kNone)
      for_each_operand(graph_.nodes[stage.node], [&](TensorId tensor, int) { need(tensor); });
  }
  routes_.resize(examples.size());
  parallel_for(count(examples), threads, [&](int id) {
    const TensorType& type = graph_.tensors[examples[id]].type;
    routes_[id] =
        std::make_unique<RouteTable>(type, placements_of(type.shape, options[examples[id]]), costs_);
  });
}

StrategySet SearchSpace::strategies_of(int node) const {
  const Node& op = graph_.nodes[node];
  const Body& body = op.body();
  std::vector<std::vector<const Split*>> per_axis(mesh().axis_count());
  for (int axis = 0; axis < mesh().axis_count(); ++axis) {
    for (const int id : splits_[node]) {
      const Split& split = catalog_.of(node)[id];
      bool suits = true;
      for_each_operand(op, [&](TensorId tensor, int value) {
        suits = suits &&
                suits_axis(split.values[value].made, graph_.tensors[tensor].type.shape, mesh().size(axis));
      });
      if (suits) per_axis[axis].push_back(&split);
    }
  }

  StrategySet set{{}, std::vector<std::vector<int>>(op.inputs.size() + op.outputs.size())};
  std::unordered_set<std::vector<int>, Hash> seen;
  std::vector<int> states;
  for_each_combination(per_axis, [&](const std::vector<const Split*>& splits) {
    const std::optional<ShardedBody> sharded = combine_splits(splits, mesh());
    if (!sharded) return;
    states.clear();
    for_each_operand(op, [&](TensorId tensor, int value) {
      states.push_back(routes(tensor).find(sharded->values[value].held()));
    });
    if (std::ranges::count(states, -1) > 0 || !seen.insert(states).second) return;
    set.times.push_back(costs_.op_cost(body, *sharded).total());
    auto state = states.begin();
    for (int operand = 0; operand < count(set.placements); ++operand) {
      if (operand >= body.input_count() || body.reads[operand]) set.placements[operand].push_back(*state++);
    }
  });
  return set;
}

void SearchSpace::build_strategy_sets(int threads) {
  std::vector<int> examples;
  HashMap<std::vector<int>, int> ids;
  std::vector<int> key;
  for (const Schedule::Stage& stage : schedule_.stages()) {
    if (stage.node == kNone) continue;
    key = splits_[stage.node];
    for_each_operand(graph_.nodes[stage.node],
                     [&](TensorId tensor, int) { key.push_back(routes_ids_[tensor]); });
    key.push_back(catalog_.operation_id(stage.node));
    strategies_ids_[stage.node] = memoized(ids, key, [&] {
      examples.push_back(stage.node);
      return count(examples) - 1;
    });
  }
  strategies_.resize(examples.size());
  parallel_for(count(examples), threads, [&](int id) { strategies_[id] = strategies_of(examples[id]); });
}

Strategy SearchSpace::strategy(int node, int index) const {
  const Node& op = graph_.nodes[node];
  const auto placement = [&](TensorId tensor, size_t operand) {
    const std::vector<int>& states = strategies(node).placements[operand];
    return states.empty() ? Placement(mesh().axis_count()) : routes(tensor).placement(states[index]);
  };
  Strategy result;
  for (size_t slot = 0; slot < op.inputs.size(); ++slot)
    result.inputs.push_back(placement(op.inputs[slot], slot));
  for (size_t i = 0; i < op.outputs.size(); ++i)
    result.outputs.push_back(placement(op.outputs[i], op.inputs.size() + i));
  return result;
}

}  // namespace dtplan
