#include "planner/explain/axis_roles.h"

#include <algorithm>

#include "planner/problem/cut_propagation.h"

namespace dtplan {
namespace {

/// Whether an op only changes how one tensor is stored.
bool only_converts(const Node& node) {
  return node.inputs.size() == 1 && std::ranges::all_of(node.body().equations, [](const Equation& equation) {
           return equation.as<prim::Input>() != nullptr || equation.as<prim::Cast>() != nullptr;
         });
}

bool overlaps_any(const std::vector<SubDim>& cuts, const SubDim& part) {
  return std::ranges::any_of(cuts, [&](const SubDim& cut) { return overlaps(cut, part); });
}

}  // namespace

int input_dim(const TensorType& type, AxisRole role) {
  if (role == AxisRole::batch) return type.rank() > 0 && type.shape[0] > 1 ? 0 : kNone;
  // Token ids are [batch, sequence], and embeddings [batch, sequence, features].
  const bool has_sequence = type.rank() == (is_floating(type.dtype) ? 3 : 2) && type.shape[1] > 1;
  return role == AxisRole::sequence && has_sequence ? 1 : kNone;
}

AxisRoles::AxisRoles(const PlanIndex& index)
    : index_(index), weights_(index.graph().tensors.size(), kNone), uses_(index.graph().inputs.size()) {
  follow_input_dims();
  find_uses();
}

void AxisRoles::follow_input_dims() {
  const Graph& graph = index_.graph();
  const OpOrder op_order(graph, Pins(index_.plan().model(), index_.plan().mesh));
  SplitCatalog catalog(graph);
  CutPropagation batch(graph, op_order, catalog);
  CutPropagation sequence(graph, op_order, catalog);
  for (const GraphInput& input : graph.inputs) {
    const TensorType& type = graph.tensors[input.tensor].type;
    if (input.kind != InputKind::input || type.rank() == 0) continue;
    // A micro-batch takes every so many samples.
    const int64_t stride = type.shape[0] % graph.microbatches == 0 ? graph.microbatches : 1;
    if (type.shape[0] > stride) batch.add_cut(input.tensor, {0, type.shape[0], stride});
    if (const int dim = input_dim(type, AxisRole::sequence); dim != kNone)
      sequence.add_cut(input.tensor, SubDim::whole(type.shape, dim));
  }
  batch.spread();
  sequence.spread();
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    batch_cuts_.push_back(batch.cuts(tensor));
    sequence_cuts_.push_back(sequence.cuts(tensor));
  }
}

void AxisRoles::find_uses() {
  const Graph& graph = index_.graph();
  const std::vector<Program::Command>& commands = index_.program().commands;
  for (int input = 0; input < count(graph.inputs); ++input) {
    if (graph.inputs[input].kind == InputKind::parameter) weights_[graph.inputs[input].tensor] = input;
  }
  for (int command = 0; command < count(commands); ++command) {
    const auto* op = commands[command].as<Instruction::Op>();
    if (op == nullptr) continue;
    const Node& node = graph.nodes[op->node];
    if (node.body().is_view() || only_converts(node)) {
      const int slot = node.body().first_read_slot();
      for (const TensorId output : node.outputs)
        weights_[output] = slot < 0 ? kNone : weights_[node.inputs[slot]];
      continue;
    }
    for (int slot = 0; slot < count(node.inputs) && index_.phase(op->node) == Phase::forward; ++slot) {
      const int input = weights_[node.inputs[slot]];
      if (input == kNone || !node.body().reads[slot]) continue;
      const bool multiplies = node.body().contains<prim::Contract>();
      Use& use = uses_[input];
      if (use.command == kNone ||
          (multiplies && !index_.computing_node(use.command)->body().contains<prim::Contract>()))
        use = {command, slot};
      const Shape& shape = graph.tensors[node.inputs[slot]].type.shape;
      if (multiplies) last_matmul_ = command;
      if (!multiplies && shape.size() == 2 && node.body().contains<prim::Gather>())
        table_rows_.push_back(shape[0]);
    }
  }
}

AxisRole AxisRoles::of_entry(TensorId tensor, const AxisPlacement& entry) const {
  if (entry.is_replicate()) return AxisRole::replicated;
  if (entry.is_partial()) return AxisRole::partial;
  if (entry.is_single()) return AxisRole::submesh;
  if (overlaps_any(batch_cuts_[tensor], entry.sub_dim)) return AxisRole::batch;
  return overlaps_any(sequence_cuts_[tensor], entry.sub_dim) ? AxisRole::sequence : AxisRole::features;
}

AxisRole AxisRoles::of_split_weight(int input, int axis) const {
  const auto [command, slot] = uses_[input];
  const Node& node = *index_.computing_node(command);
  const Body& body = node.body();
  const ShardedBody& sharded = *index_.program().commands[command].sharded;
  const Shape& shape = body.equations[slot].type.shape;
  const int dim = sharded.values[slot].made[axis].sub_dim.dim;
  const bool multiplies = body.contains<prim::Contract>();
  if (shape.size() < 2 || !(multiplies || body.contains<prim::Gather>())) return AxisRole::features;

  const OpKind kind = node.operation->traits.kind;
  const bool is_stack = index_.graph().tensors[index_.graph().inputs[input].tensor].type.rank() == 3 &&
                        shape.size() == 3 && kind != OpKind::convolution &&
                        kind != OpKind::transposed_convolution;
  if (is_stack && dim == 0) return AxisRole::expert;
  const bool splits_result = sharded.values[body.results[0]].made[axis].is_shard();
  if (!multiplies) return splits_result ? AxisRole::features : AxisRole::vocabulary;
  if (!splits_result) return AxisRole::row;
  // The head is the last matmul, and has a column for each row of an embedding.
  const bool is_head = command == last_matmul_ && std::ranges::count(table_rows_, shape[dim]) > 0;
  return is_head ? AxisRole::vocabulary : AxisRole::column;
}

AxisRole AxisRoles::of_input(int input, int axis) const {
  const AxisPlacement& stored = index_.plan().inputs[input][axis];
  const auto [command, slot] = uses_[input];
  if (command == kNone) return of_entry(index_.graph().inputs[input].tensor, stored);
  const AxisPlacement& used = index_.program().commands[command].sharded->values[slot].made[axis];
  if (used.is_shard()) return of_split_weight(input, axis);
  if (used.is_single()) return AxisRole::submesh;
  return stored.is_shard() ? AxisRole::gathered : AxisRole::replicated;
}

AxisRole AxisRoles::of_activations(int command, int axis) const {
  const Program::Command& own = index_.program().commands[command];
  AxisRole found = AxisRole::replicated;
  for (const std::vector<int>* values : {&own.writes, &own.reads}) {
    for (const int value : *values) {
      if (value == kNone || weights_[index_.program().values[value].tensor] != kNone) continue;
      const auto& [tensor, placement] = index_.program().values[value];
      const AxisRole role = of_entry(tensor, placement[axis]);
      if (placement[axis].is_shard()) return role;
      if (found == AxisRole::replicated) found = role;
    }
  }
  return found;
}

AxisRole AxisRoles::of_op(int command, int axis) const {
  const AxisRole of_rest = of_activations(command, axis);
  bool splits_weight = false;
  for (const int value : index_.program().commands[command].reads) {
    if (value == kNone) continue;
    const auto& [tensor, placement] = index_.program().values[value];
    if (weights_[tensor] == kNone || !placement[axis].is_shard()) continue;
    if (const AxisRole role = of_input(weights_[tensor], axis); is_model_parallel(role)) return role;
    splits_weight = true;
  }
  return splits_weight && of_rest == AxisRole::replicated ? AxisRole::features : of_rest;
}

AxisRole AxisRoles::of_compute(int axis) const {
  std::array<Nanoseconds, kAxisRoleNames.size()> times{};
  for (int command = 0; command < count(index_.program().commands); ++command) {
    const auto* op = index_.program().commands[command].as<Instruction::Op>();
    if (op != nullptr && index_.phase(op->node) == Phase::forward)
      times[static_cast<size_t>(of_activations(command, axis))] += index_.program().commands[command].compute;
  }
  return static_cast<AxisRole>(std::ranges::max_element(times) - times.begin());
}

std::vector<AxisRole> AxisRoles::of_tensor(TensorId tensor) const {
  const int input = index_.input_of(tensor);
  const int command = index_.command_of(tensor);
  std::vector<AxisRole> roles;
  for (int axis = 0; axis < index_.plan().mesh.axis_count() && (input != kNone || command != kNone); ++axis)
    roles.push_back(input != kNone ? of_input(input, axis) : of_op(command, axis));
  return roles;
}

}  // namespace dtplan
