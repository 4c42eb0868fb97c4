#include "planner/problem/search_space.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "planner/base/cancellation.h"
#include "planner/base/combinations.h"
#include "planner/base/parallel.h"
#include "planner/base/text.h"
#include "planner/plan/xla_limits.h"

namespace dtplan {
namespace {

/// Leaves the splits of an attention op that the method has. Its operands are [batch, heads, rows, features].
void keep_to_method(ContextMethod method, bool is_context_axis, const Body& body,
                    std::vector<const Split*>& splits) {
  const int barred = method == ContextMethod::all_to_all ? 2 : 1;
  if (method == ContextMethod::any || !body.is_attention || body.equations[0].type.rank() != 4) return;
  std::erase_if(splits, [&](const Split* split) {
    const AxisPlacement& made = split->values[0].made;
    return made.is_shard() && (made.sub_dim.dim == barred || (made.sub_dim.dim == 0 && is_context_axis));
  });
}

}  // namespace

int named_expert_axis(const TrainingStep& step, const Mesh& mesh) {
  const auto found =
      std::ranges::find(mesh.axes(), "ep", [](const MeshAxis& axis) { return lowercase(axis.name); });
  if (!step.recipe.expert_imbalance || found == mesh.axes().end() || found->size == 1) return kNone;
  return static_cast<int>(found - mesh.axes().begin());
}

AxisSet context_axes(const Mesh& mesh, const Framework& framework) {
  AxisSet axes = 0;
  for (int axis = 0; axis < mesh.axis_count() && framework.context != ContextMethod::any; ++axis) {
    const std::string name = lowercase(mesh.axes()[axis].name);
    if (name == "cp" || (name == "ep" && axes != 0)) axes |= axis_bit(axis);
  }
  return axes;
}

SearchSpace::SearchSpace(const TrainingStep& step, const Pins& pins, const CostModel& costs, int threads,
                         SplitFilter allows, AxisGroups groups)
    : step_(step),
      graph_(step.graph()),
      pins_(pins),
      costs_(costs),
      bucketed_costs_(costs.in_buckets_of(step.typical_bucket)),
      op_order_(graph_, pins),
      catalog_(graph_, costs.framework().is_annotated ? xla_can_split : allows),
      options_(graph_, pins, costs.mesh(), op_order_, catalog_, std::move(groups),
               costs.framework().causal_balance == 0 && !costs.framework().is_annotated),
      routes_ids_(graph_.tensors.size(), kNone),
      strategies_ids_(graph_.nodes.size(), kNone) {
  build_route_tables(threads);
  build_strategy_sets(threads);
}

void SearchSpace::build_route_tables(int threads) {
  std::vector<TensorId> examples;
  HashMap<std::vector<double>, int> ids;
  std::vector<double> key;
  const auto is_bucketed = [&](TensorId tensor) { return step_.roles[tensor] != TensorRole::activation; };
  const auto need = [&](TensorId tensor) {
    if (routes_ids_[tensor] != kNone) return;
    const TensorType& type = graph_.tensors[tensor].type;
    key = {static_cast<double>(size_of(type.dtype)), static_cast<double>(type.rank()),
           is_bucketed(tensor) ? 1.0 : 0.0, static_cast<double>(type.ragged.experts),
           static_cast<double>(type.ragged.choices)};
    key.insert(key.end(), type.shape.begin(), type.shape.end());
    options_.append_key(tensor, key);
    routes_ids_[tensor] = memoized(ids, key, [&] {
      examples.push_back(tensor);
      return count(examples) - 1;
    });
  };
  for (const GraphInput& input : graph_.inputs) need(input.tensor);
  for (const GraphOutput& output : graph_.outputs) need(output.tensor);
  for (const OpOrder::Job& job : op_order_.jobs()) {
    if (job.node != kNone)
      for_each_operand(graph_.nodes[job.node], [&](TensorId tensor, int) { need(tensor); });
  }
  routes_.resize(examples.size());
  parallel_for(count(examples), threads, [&](int id) {
    const TensorType& type = graph_.tensors[examples[id]].type;
    routes_[id] = std::make_unique<RouteTable>(type, options_.placements(examples[id]),
                                               is_bucketed(examples[id]) ? bucketed_costs_ : costs_,
                                               options_.groups_of(examples[id]));
  });
}

StrategySet SearchSpace::strategies_of(int node) const {
  const Node& op = graph_.nodes[node];
  const Body& body = op.body();
  const AxisGroups& groups = options_.groups();
  std::vector<std::vector<const Split*>> per_group(groups.size());
  for (int group = 0; group < count(groups); ++group) {
    for (const int id : splits(node)) {
      const Split& split = catalog_.of(node)[id];
      bool suits = true;
      for_each_operand(op, [&](TensorId tensor, int value) {
        suits = suits && options_.offers(tensor, groups[group], split.values[value].made);
      });
      if (suits) per_group[group].push_back(&split);
    }
    if (lowercase(mesh().axes()[std::bit_width(groups[group]) - 1].name) != "tp")
      keep_to_method(costs_.framework().context,
                     (context_axes(mesh(), costs_.framework()) & groups[group]) == groups[group], body,
                     per_group[group]);
    const int expert_axis = named_expert_axis(step_, mesh());
    if (expert_axis == kNone || groups[group] != axis_bit(expert_axis) || !body.contains<prim::Contract>() ||
        !body.equations[0].type.is_ragged())
      continue;
    const auto keeps_experts_whole = [&](const Split* split) {
      return !splits_experts(split->values[0].made, body.equations[0].type.ragged);
    };
    if (!std::ranges::all_of(per_group[group], keeps_experts_whole))
      std::erase_if(per_group[group], keeps_experts_whole);
  }

  StrategySet set{{}, {}, std::vector<std::vector<int>>(op.inputs.size() + op.outputs.size())};
  std::unordered_set<std::vector<int>, Hash> seen;
  std::vector<int> states;
  std::vector<const Split*> splits;
  for_each_combination(per_group, [&](const std::vector<const Split*>& by_group) {
    throw_if_cancelled();
    options_.spread_over_axes(by_group, splits);
    const std::optional<ShardedBody> sharded = combine_splits(splits, mesh());
    if (!sharded) return;
    states.clear();
    for_each_operand(op, [&](TensorId tensor, int value) {
      states.push_back(routes(tensor).find(sharded->values[value].held()));
    });
    if (std::ranges::count(states, -1) > 0 || !seen.insert(states).second) return;
    if (!follows_from_operands(catalog_.of(node).splitter(), *sharded, mesh())) return;
    const OpCost cost = costs_.op_cost(body, *sharded);
    set.times.push_back(cost.total());
    set.communicates.push_back(!cost.exchanges.empty());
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
  for (const OpOrder::Job& job : op_order_.jobs()) {
    if (job.node == kNone) continue;
    key = splits(job.node);
    for_each_operand(graph_.nodes[job.node],
                     [&](TensorId tensor, int) { key.push_back(routes_ids_[tensor]); });
    key.push_back(catalog_.operation_id(job.node));
    strategies_ids_[job.node] = memoized(ids, key, [&] {
      examples.push_back(job.node);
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
