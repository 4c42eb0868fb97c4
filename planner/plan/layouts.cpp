#include "planner/plan/layouts.h"

#include <algorithm>
#include <numeric>

#include "planner/base/text.h"

namespace dtplan {
namespace {

/// The states of one node that are still allowed. A wish that none of them can grant is passed over.
class Candidates {
 public:
  explicit Candidates(int states) : states_(states) { std::iota(states_.begin(), states_.end(), 0); }

  template <class Wanted>
  bool prefer(Wanted&& wanted) {
    if (std::ranges::none_of(states_, wanted)) return false;
    std::erase_if(states_, [&](int state) { return !wanted(state); });
    return true;
  }
  const std::vector<int>& states() const { return states_; }

 private:
  std::vector<int> states_;
};

bool shards_dim(const AxisPlacement& entry, int dim) { return entry.is_shard() && entry.sub_dim.dim == dim; }

bool shards_within(const AxisPlacement& entry, const SubDim& cut) {
  return shards_dim(entry, cut.dim) && cut.period % entry.sub_dim.period == 0 &&
         entry.sub_dim.unit % cut.unit == 0;
}

/// The dim that `axis` splits of an input; kNone if it is replicated.
int stored_dim(const GraphInput& input, const Shape& shape, int axis, const WeightRoles& roles,
               const Layout& layout) {
  if (input.kind == InputKind::input) return has_axis(layout.data_axes, axis) ? 0 : kNone;
  if (input.kind != InputKind::parameter) return kNone;
  const int parallel_dim = layout.tensor_axis == kNone ? kNone : roles.parallel_dim(input.tensor);
  if (axis == layout.tensor_axis) return parallel_dim;
  if (!has_axis(layout.sharding_axes, axis)) return kNone;
  for (int dim = 0; dim < count(shape); ++dim) {
    if (dim != parallel_dim && shape[dim] > 1) return dim;
  }
  return 0;
}

Candidates input_states(const Formulation& formulation, int index, const WeightRoles& roles,
                        const Layout& layout) {
  const SearchSpace& space = formulation.space();
  const GraphInput& input = space.graph().inputs[index];
  const std::vector<int>& states = formulation.states(formulation.input_port(index));
  Candidates candidates(count(states));
  for (int axis = 0; axis < space.mesh().axis_count(); ++axis) {
    const auto entry = [&](int state) { return space.routes(input.tensor).placement(states[state])[axis]; };
    const int dim = stored_dim(input, space.graph().tensors[input.tensor].type.shape, axis, roles, layout);
    if (!candidates.prefer([&](int state) { return shards_dim(entry(state), dim); })) {
      candidates.prefer([&](int state) { return entry(state).is_replicate(); });
    }
  }
  return candidates;
}

Candidates op_states(const SearchSpace& space, int node, const WeightRoles& roles, const Layout& layout) {
  const Node& op = space.graph().nodes[node];
  const Body& body = op.body();
  const StrategySet& strategies = space.strategies(node);
  const int inputs = body.input_count();
  const auto entry = [&](int state, int operand, int axis) -> const AxisPlacement& {
    const TensorId tensor = operand < inputs ? op.inputs[operand] : op.outputs[operand - inputs];
    return space.routes(tensor).placement(strategies.placements[operand][state])[axis];
  };
  Candidates candidates(strategies.size());
  const Split* batch = roles.batch_split(node);
  for (int operand = 0; batch != nullptr && operand < count(strategies.placements); ++operand) {
    const AxisPlacement& wanted =
        batch->values[operand < inputs ? operand : body.results[operand - inputs]].made;
    if (!wanted.is_shard()) continue;
    for (int axis = 0; axis < space.mesh().axis_count(); ++axis) {
      if (!has_axis(layout.data_axes, axis)) continue;
      candidates.prefer(
          [&](int state) { return shards_within(entry(state, operand, axis), wanted.sub_dim); });
    }
    break;
  }
  if (layout.tensor_axis == kNone || !(body.contains<prim::Contract>() || body.contains<prim::Gather>()))
    return candidates;
  for (int slot = 0; slot < inputs; ++slot) {
    const int dim = body.reads[slot] ? roles.parallel_dim_in_view(op.inputs[slot]) : kNone;
    if (dim != kNone)
      candidates.prefer([&](int state) { return shards_dim(entry(state, slot, layout.tensor_axis), dim); });
  }
  return candidates;
}

}  // namespace

const std::vector<std::string>& layout_names() {
  static const std::vector<std::string> names = {"ddp", "fsdp", "hsdp", "tp", "fsdp+tp"};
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
  } else if (name == "tp" || (name == "fsdp+tp" && last > 0)) {
    layout.tensor_axis = last;
  }
  if (layout.tensor_axis != kNone) layout.data_axes &= ~axis_bit(layout.tensor_axis);
  if (name.starts_with("fsdp")) layout.sharding_axes = layout.data_axes;
  if (name == "hsdp") layout.sharding_axes = axis_bit(last);
  return layout;
}

std::vector<std::vector<int>> allowed_states(const Formulation& formulation, const WeightRoles& roles,
                                             const Layout& layout) {
  const SearchSpace& space = formulation.space();
  std::vector<std::vector<int>> allowed(formulation.problem().node_count());
  for (int input = 0; input < count(space.graph().inputs); ++input) {
    const Formulation::Port& port = formulation.input_port(input);
    allowed[port.node] = input_states(formulation, input, roles, layout).states();
    // A parameter stays as it is stored between its uses, so FSDP gathers it again for the backward pass.
    const int holder = formulation.input_holder(input).node;
    if (holder != kNone && space.graph().inputs[input].kind == InputKind::parameter) {
      allowed[holder] = {formulation.states(port)[allowed[port.node].front()]};
    }
  }
  const std::vector<Schedule::Stage>& stages = space.schedule().stages();
  for (int stage = 0; stage < count(stages); ++stage) {
    if (stages[stage].node != kNone)
      allowed[formulation.op_node(stage)] = op_states(space, stages[stage].node, roles, layout).states();
  }
  return allowed;
}

solver::Choice random_choice(const solver::Problem& problem, uint64_t seed) {
  solver::Choice choice(problem.node_count());
  for (int node = 0; node < problem.node_count(); ++node)
    choice[node] = static_cast<int>(mix(mix(0, seed), node) % problem.state_counts[node]);
  return choice;
}

}  // namespace dtplan
