#include "planner/search/presets/preset_states.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace dtplan {
namespace {

bool act_as_one(const Placement& placement, AxisSet axes) {
  const AxisPlacement* outer = nullptr;
  for (int axis = 0; axis < count(placement); ++axis) {
    if (!has_axis(axes, axis)) continue;
    const AxisPlacement& inner = placement[axis];
    const bool continues = outer != nullptr && outer->is_shard() && inner.is_shard() &&
                           outer->sub_dim.dim == inner.sub_dim.dim &&
                           outer->sub_dim.unit == inner.sub_dim.period;
    if (outer != nullptr && *outer != inner && !continues) return false;
    outer = &inner;
  }
  return true;
}

/// The states of one node that are still allowed. A preference that none of them meets is ignored.
class Candidates {
 public:
  explicit Candidates(int states) : states_(solver::indices(states)) {}

  template <class Wanted>
  bool prefer(Wanted&& wanted) {
    if (std::ranges::none_of(states_, wanted)) return false;
    std::erase_if(states_, [&](int state) { return !wanted(state); });
    return true;
  }
  const std::vector<int>& states() const { return states_; }

  /// Axes of `free_axes` that have one role act as one axis. `placement(state)` is a tensor's.
  template <class PlacementOf>
  void prefer_as_one(AxisSet free_axes, const PresetAxes& preset, PlacementOf&& placement) {
    for (const AxisSet axes : {free_axes & preset.sharding_axes, free_axes & ~preset.sharding_axes}) {
      if (std::popcount(axes) > 1) prefer([&](int state) { return act_as_one(placement(state), axes); });
    }
  }

 private:
  std::vector<int> states_;
};

bool shards_dim(const AxisPlacement& entry, int dim) { return entry.is_shard() && entry.sub_dim.dim == dim; }

bool shards_within(const AxisPlacement& entry, const SubDim& cut) {
  return shards_dim(entry, cut.dim) && cut.period % entry.sub_dim.period == 0 &&
         entry.sub_dim.unit % cut.unit == 0;
}

/// The dim that `axis` splits of a parameter, or of a tensor like it that `sharding_axes` split; kNone if it
/// is replicated.
int weight_dim(TensorId parameter, const Shape& shape, int axis, AxisSet sharding_axes,
               const WeightRoles& roles, const PresetAxes& preset) {
  if (roles.expert_axis(preset) != kNone && roles.is_of_experts(parameter)) {
    if (has_axis(roles.expert_axes(preset), axis)) return 0;
    const bool is_sharded =
        has_axis(sharding_axes, axis) || (axis == preset.tensor_axis && sharding_axes != 0);
    return is_sharded ? std::min(1, count(shape) - 1) : kNone;
  }
  const int parallel_dim = preset.tensor_axis == kNone ? kNone : roles.parallel_dim(parameter);
  if (axis == preset.tensor_axis) return parallel_dim;
  if (!has_axis(sharding_axes, axis)) return kNone;
  for (int dim = 0; dim < count(shape); ++dim) {
    if (dim != parallel_dim && shape[dim] > 1 && roles.may_store_along(parameter, dim, sharding_axes))
      return dim;
  }
  return 0;
}

/// The dim that `axis` splits of an input; kNone if it is replicated.
int stored_dim(const GraphInput& input, const Shape& shape, int axis, const WeightRoles& roles,
               const PresetAxes& preset) {
  if (input.kind == InputKind::input)
    return has_axis(preset.data_axes, axis) ? roles.sample_dim(input.tensor) : kNone;
  const TensorId parameter = roles.parameter_of(input.tensor);
  if (parameter == kNone) return kNone;
  return weight_dim(parameter, shape, axis,
                    parameter == input.tensor ? preset.sharding_axes : preset.state_axes, roles, preset);
}

/// An update runs where its state lies. A gradient is summed in shards, or else wherever is cheapest
/// unsharded.
Candidates optimizer_states(const SearchSpace& space, int node, const WeightRoles& roles,
                            const PresetAxes& preset) {
  const Node& op = space.graph().nodes[node];
  const TensorId result = op.outputs[0];
  const std::vector<int>& states = space.strategies(node).placements[op.inputs.size()];
  Candidates candidates(count(states));
  for (int axis = 0; axis < space.mesh().axis_count(); ++axis) {
    const auto entry = [&](int state) { return space.routes(result).placement(states[state])[axis]; };
    const int dim =
        weight_dim(roles.parameter_of(result), space.graph().tensors[result].type.shape, axis,
                   op.phase == Phase::update ? preset.state_axes : preset.gradient_axes, roles, preset);
    // With one micro-batch nothing is summed, and a gradient may go straight to where it is applied.
    if (dim == kNone && op.phase != Phase::update && space.graph().microbatches == 1) continue;
    if (!candidates.prefer([&](int state) { return shards_dim(entry(state), dim); }))
      candidates.prefer([&](int state) { return !entry(state).is_shard(); });
  }
  return candidates;
}

Candidates input_states(const Formulation& formulation, int index, const WeightRoles& roles,
                        const PresetAxes& preset) {
  const SearchSpace& space = formulation.space();
  const GraphInput& input = space.graph().inputs[index];
  const std::vector<int>& states = formulation.states(formulation.input_port(index));
  Candidates candidates(count(states));
  for (int axis = 0; axis < space.mesh().axis_count(); ++axis) {
    const auto entry = [&](int state) { return space.routes(input.tensor).placement(states[state])[axis]; };
    const int dim = stored_dim(input, space.graph().tensors[input.tensor].type.shape, axis, roles, preset);
    if (!candidates.prefer([&](int state) { return shards_dim(entry(state), dim); })) {
      candidates.prefer([&](int state) { return entry(state).is_replicate(); });
    }
  }
  return candidates;
}

/// A parameter stays as it is `stored`, so FSDP gathers it again for the backward pass. It is whole along the
/// axes that split it only between steps.
int state_between_uses(const SearchSpace& space, int index, int stored, const WeightRoles& roles,
                       const PresetAxes& preset, const PresetAxes& between_steps) {
  if (preset == between_steps) return stored;
  const GraphInput& input = space.graph().inputs[index];
  const Shape& shape = space.graph().tensors[input.tensor].type.shape;
  const RouteTable& routes = space.routes(input.tensor);
  Placement gathered = routes.placement(stored);
  for (int axis = 0; axis < count(gathered); ++axis) {
    if (stored_dim(input, shape, axis, roles, preset) != stored_dim(input, shape, axis, roles, between_steps))
      gathered[axis] = {};
  }
  const int state = routes.find(gathered);
  return state >= 0 ? state : stored;
}

Candidates op_states(const SearchSpace& space, int node, const WeightRoles& roles, const PresetAxes& preset) {
  const Node& op = space.graph().nodes[node];
  if (roles.parameter_of(op.outputs[0]) != kNone) return optimizer_states(space, node, roles, preset);
  const Body& body = op.body();
  const StrategySet& strategies = space.strategies(node);
  const int inputs = body.input_count();
  const auto placement = [&](int state, int operand) -> const Placement& {
    const TensorId tensor = operand < inputs ? op.inputs[operand] : op.outputs[operand - inputs];
    return space.routes(tensor).placement(strategies.placements[operand][state]);
  };
  Candidates candidates(strategies.size());
  // Only the experts' matmuls are told how to lie. The search says where rows go to their experts and come
  // back.
  const AxisSet expert_axes = roles.follows_experts(node) ? roles.expert_axes(preset) : 0;
  const AxisSet data_axes = preset.data_axes & ~expert_axes;
  if (expert_axes != 0 && body.contains<prim::Contract>()) {
    for (int operand = 0; operand < count(strategies.placements); ++operand) {
      const TensorType& type =
          body.equations[operand < inputs ? operand : body.results[operand - inputs]].type;
      if (strategies.placements[operand].empty()) continue;
      for (int axis = 0; axis < space.mesh().axis_count() && type.rank() == 3; ++axis) {
        if (has_axis(expert_axes, axis))
          candidates.prefer([&](int state) { return shards_dim(placement(state, operand)[axis], 0); });
      }
      for (int axis = 0; axis < space.mesh().axis_count() && type.is_ragged(); ++axis) {
        candidates.prefer([&](int state) {
          const AxisPlacement& entry = placement(state, operand)[axis];
          return entry.is_shard() && splits_experts(entry, type.ragged) == has_axis(expert_axes, axis);
        });
      }
    }
  }
  const AxisSet context = context_axes(space.mesh(), space.costs().framework());
  AxisSet free_axes = data_axes & working_axes(space.mesh());
  const Split* batch = roles.batch_split(node);
  for (int operand = 0; batch != nullptr && operand < count(strategies.placements); ++operand) {
    const AxisPlacement& wanted =
        batch->values[operand < inputs ? operand : body.results[operand - inputs]].made;
    if (!wanted.is_shard()) continue;
    for (int axis = 0; axis < space.mesh().axis_count(); ++axis) {
      if (!has_axis(data_axes & ~context, axis)) continue;
      if (candidates.prefer(
              [&](int state) { return shards_within(placement(state, operand)[axis], wanted.sub_dim); }))
        free_axes &= ~axis_bit(axis);
    }
    break;
  }
  for (int operand = 0; operand < count(strategies.placements); ++operand) {
    if (!strategies.placements[operand].empty())
      candidates.prefer_as_one(
          free_axes, preset, [&](int state) -> auto& { return placement(state, operand); });
  }
  if (preset.tensor_axis == kNone || !(body.contains<prim::Contract>() || body.contains<prim::Gather>()))
    return candidates;
  for (int slot = 0; slot < inputs; ++slot) {
    const int dim = body.reads[slot] ? roles.parallel_dim_in_view(op.inputs[slot]) : kNone;
    if (dim != kNone)
      candidates.prefer(
          [&](int state) { return shards_dim(placement(state, slot)[preset.tensor_axis], dim); });
  }
  return candidates;
}

/// Ops with equal keys get equal states.
std::vector<uint64_t> op_key(const SearchSpace& space, int node, const WeightRoles& roles) {
  std::vector<uint64_t> key = {static_cast<uint64_t>(space.strategies_id(node)),
                               std::bit_cast<uintptr_t>(roles.batch_split(node)),
                               roles.follows_experts(node)};
  for (const TensorId input : space.graph().nodes[node].inputs)
    key.push_back(roles.parallel_dim_in_view(input));
  if (const TensorId parameter = roles.parameter_of(space.graph().nodes[node].outputs[0]); parameter != kNone)
    key.insert(key.end(),
               {static_cast<uint64_t>(roles.parallel_dim(parameter)), roles.is_of_experts(parameter)});
  return key;
}

Candidates output_states(const Formulation& formulation, int output, const PresetAxes& preset) {
  const SearchSpace& space = formulation.space();
  const RouteTable& routes = space.routes(space.graph().outputs[output].tensor);
  const std::vector<int>& states = formulation.states(formulation.output_port(output));
  Candidates candidates(count(states));
  candidates.prefer_as_one(
      preset.data_axes & working_axes(space.mesh()),
      preset, [&](int state) -> auto& { return routes.placement(states[state]); });
  return candidates;
}

/// A tensor is held as it is made, or as one of its readers takes it.
void restrict_holders(const Formulation& formulation, Shortlists& allowed) {
  const OpOrder& op_order = formulation.space().op_order();
  const std::vector<Formulation::ChoiceNode>& nodes = formulation.nodes();
  std::vector<std::vector<int>> met(formulation.space().graph().tensors.size());
  for (const Formulation::Transfer& transfer : formulation.transfers()) {
    const Formulation::Port source = transfer.source;
    const Formulation::Port target = transfer.target;
    if (nodes[source.node].held == kNone && nodes[target.node].held == kNone) continue;
    std::vector<int>& states = met[op_order.root(transfer.tensor)];
    const auto meet = [&](int state) {
      if (state >= 0) solver::insert_sorted(states, state);
    };
    const std::vector<int>& made = formulation.states(source);
    const std::vector<int>& taken = formulation.states(target);
    for (const int state : allowed[source.node]) meet(made[state]);
    for (const int state : allowed[target.node]) meet(formulation.access(transfer).preimage(taken[state]));
  }
  for (int node = 0; node < count(nodes); ++node) {
    if (nodes[node].held != kNone && allowed[node].empty()) allowed[node] = met[nodes[node].held];
  }
}

}  // namespace

Shortlists allowed_states(const Formulation& formulation, const WeightRoles& roles,
                          const PresetAxes& preset) {
  const SearchSpace& space = formulation.space();
  Shortlists allowed(formulation.nodes().size());
  // To gather ZeRO-1's new weights under the next step, a step must leave them as their state lies.
  std::vector<PresetAxes> between_steps(space.graph().inputs.size(), preset);
  for (const GraphOutput& output : space.graph().outputs) {
    if (output.placed_like() != kNone && space.costs().framework().follows_plan_in(Overlap::updates))
      between_steps[output.placed_like()].sharding_axes = preset.state_axes;
  }
  for (int input = 0; input < count(space.graph().inputs); ++input) {
    const Formulation::Port& port = formulation.input_port(input);
    allowed[port.node] = input_states(formulation, input, roles, between_steps[input]).states();
    const int holder = formulation.input_holder(input).node;
    if (holder == kNone || space.graph().inputs[input].kind != InputKind::parameter) continue;
    allowed[holder] = {state_between_uses(space, input, formulation.states(port)[allowed[port.node].front()],
                                          roles, preset, between_steps[input])};
  }
  const std::vector<OpOrder::Job>& jobs = space.op_order().jobs();
  HashMap<std::vector<uint64_t>, std::vector<int>> known;
  for (int job = 0; job < count(jobs); ++job) {
    const int node = jobs[job].node;
    const int output = jobs[job].output;
    if (node != kNone) {
      allowed[formulation.op_node(job)] = memoized(
          known, op_key(space, node, roles), [&] { return op_states(space, node, roles, preset).states(); });
    } else if (std::vector<int>& states = allowed[formulation.output_port(output).node]; states.empty()) {
      states = output_states(formulation, output, preset).states();
    }
  }
  restrict_holders(formulation, allowed);
  return allowed;
}

double stored_bytes(const Formulation& formulation, const WeightRoles& roles, const PresetAxes& preset) {
  const SearchSpace& space = formulation.space();
  double bytes = 0;
  for (int input = 0; input < count(space.graph().inputs); ++input) {
    const TensorId tensor = space.graph().inputs[input].tensor;
    if (space.op_order().uses(tensor).empty()) continue;
    const Candidates candidates = input_states(formulation, input, roles, preset);
    int64_t least = INT64_MAX;
    for (const int state : candidates.states())
      least = std::min(least,
                       space.routes(tensor).bytes(formulation.states(formulation.input_port(input))[state]));
    bytes += static_cast<double>(least);
  }
  return bytes;
}

}  // namespace dtplan
