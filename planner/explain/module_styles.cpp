#include "planner/explain/module_styles.h"

#include <algorithm>
#include <map>

#include "planner/base/disjoint_sets.h"

namespace dtplan {
namespace {

bool is_split_for_compute(AxisRole role) { return is_model_parallel(role) || role == AxisRole::features; }

int tensor_axis(const AxisRoles& roles, const std::vector<ModuleStyle>& weights) {
  const Graph& graph = roles.index().graph();
  std::vector<double> bytes(roles.index().plan().mesh.axis_count());
  for (int axis = 0; axis < count(bytes); ++axis) {
    for (const ModuleStyle& weight : weights) {
      if (is_split_for_compute(roles.of_input(weight.input, axis)))
        bytes[axis] += static_cast<double>(graph.tensors[graph.inputs[weight.input].tensor].type.bytes());
    }
  }
  const auto most = std::max_element(bytes.rbegin(), bytes.rend());
  return *most == 0 ? kNone : static_cast<int>(bytes.rend() - most) - 1;
}

void choose_style(const AxisRoles& roles, int axis, ModuleStyle& style) {
  const PlanIndex& index = roles.index();
  const AxisRole role = roles.of_input(style.input, axis);
  if (!is_split_for_compute(role)) return;
  const TensorId weight = index.graph().inputs[style.input].tensor;
  const int command = roles.use(style.input).command;
  const Body& body = index.computing_node(command)->body();
  const bool looks_up = !body.contains<prim::Contract>() && body.contains<prim::Gather>();
  const bool splits_result =
      index.program().commands[command].sharded->values[body.results[0]].made[axis].is_shard();
  const AxisPlacement& stored = index.plan().inputs[style.input][axis];
  const auto is_forward = [&](int reader) {
    return index.phase(index.graph().tensors[index.tensor_of(reader)].producer) == Phase::forward;
  };
  const auto moves_along = [&](int move) {
    return move < command &&
           has_axis(index.plan().instructions[move].as<Instruction::Redistribution>()->move.axes, axis);
  };
  const std::string& name = index.label(weight);
  // A Linear's weight is [out, in], and an Embedding's [rows, out].
  const int result_dim = looks_up ? 1 : 0;
  if (!stored.is_shard() || std::ranges::any_of(index.moves_of(weight), moves_along)) {
    style.refusal = "the plan stores it in one placement and splits it in another";
  } else if (std::ranges::count_if(index.readers_of(weight), is_forward) > 1) {
    style.refusal = "several ops share it, as tied modules do";
  } else if (index.graph().tensors[weight].type.rank() != 2 ||
             !(looks_up || body.contains<prim::Contract>()) ||
             (stored.sub_dim.dim == result_dim) != splits_result ||
             !(name.ends_with(".weight") || name.find('.') == std::string::npos)) {
    style.refusal = "it is not the weight of a Linear or an Embedding";
  } else {
    style.kind = splits_result ? ModuleStyle::colwise : ModuleStyle::rowwise;
  }
}

/// Finds the stretches of the forward pass that run from colwise modules to rowwise ones on plain shards,
/// with nothing in between that a model's own code, which knows of no mesh, would get wrong.
class Stretches {
 public:
  Stretches(const AxisRoles& roles, const ModuleStyles& styles)
      : index_(roles.index()),
        axis_(styles.axis),
        stretches_(index_.program().values.size()),
        is_broken_(index_.program().values.size()),
        is_learned_(is_broken_.size()) {
    for (int input = 0; input < count(index_.graph().inputs); ++input) {
      is_broken_[input] = true;
      is_learned_[input] = index_.graph().inputs[input].kind == InputKind::parameter;
    }
    std::map<int, ModuleStyle::Kind> kinds;
    for (const ModuleStyle& style : styles.weights) {
      if (style.kind != ModuleStyle::whole) kinds[roles.use(style.input).command] = style.kind;
    }
    for (int command = 0; command < count(index_.program().commands); ++command) {
      const int producer = index_.graph().tensors[index_.tensor_of(command)].producer;
      if (producer != kNone && index_.phase(producer) != Phase::forward) continue;
      const auto kind = kinds.find(command);
      follow(command, kind == kinds.end() ? ModuleStyle::whole : kind->second);
    }
  }

  bool is_sound(int value) { return is_split(value) && !is_broken_[stretches_.leader(value)]; }

 private:
  bool is_split(int value) const {
    return value != kNone && index_.program().values[value].placement[axis_].is_shard();
  }

  void follow(int id, ModuleStyle::Kind kind) {
    const Program::Command& command = index_.program().commands[id];
    const auto is_learned = [&](int value) { return value != kNone && is_learned_[value]; };
    for (const int value : command.writes)
      is_learned_[value] = std::ranges::any_of(command.reads, is_learned);
    const auto* op = index_.plan().instructions[id].as<Instruction::Op>();
    const auto* move = index_.plan().instructions[id].as<Instruction::Redistribution>();
    if (op != nullptr && index_.phase(op->node) != Phase::forward) return;
    if (kind != ModuleStyle::whole) return;
    // A move that is only for the backward pass does not matter here, but is taken as a break all the same.
    const auto is_along = [&](const Program::Collective& one) { return has_axis(one.move.axes, axis_); };
    bool breaks = command.writes.empty() || (move != nullptr && has_axis(move->move.axes, axis_)) ||
                  std::ranges::any_of(command.collectives, is_along) ||
                  !std::ranges::all_of(command.writes, [&](int value) { return is_split(value); }) ||
                  std::ranges::none_of(command.reads, [&](int value) { return is_split(value); });
    int first = kNone;
    for (const std::vector<int>* values : {&command.reads, &command.writes}) {
      for (const int value : *values) {
        // The gradient of a whole operand would be only this rank's part of it.
        breaks = breaks || (is_learned(value) && !is_split(value));
        if (!is_split(value)) continue;
        breaks = breaks || is_broken_[stretches_.leader(value)];
        if (first == kNone) first = stretches_.leader(value);
        stretches_.merge(value, first);
      }
    }
    if (first != kNone) is_broken_[first] = breaks;
  }

  const PlanIndex& index_;
  int axis_;
  DisjointSets stretches_;  ///< By value, as are the other two.
  std::vector<bool> is_broken_, is_learned_;
};

}  // namespace

ModuleStyles module_styles(const AxisRoles& roles) {
  const PlanIndex& index = roles.index();
  const Graph& graph = index.graph();
  ModuleStyles styles;
  for (int input = 0; input < count(graph.inputs); ++input) {
    if (roles.use(input).command != kNone && graph.tensors[graph.inputs[input].tensor].type.rank() >= 2)
      styles.weights.push_back({input});
  }
  styles.axis = tensor_axis(roles, styles.weights);
  if (styles.axis == kNone) return styles;
  for (ModuleStyle& style : styles.weights) choose_style(roles, styles.axis, style);

  Stretches stretches(roles, styles);
  for (ModuleStyle& style : styles.weights) {
    if (style.kind == ModuleStyle::whole) continue;
    const Program::Command& command = index.program().commands[roles.use(style.input).command];
    const std::vector<int>& side = style.kind == ModuleStyle::colwise ? command.writes : command.reads;
    style.is_paired = std::ranges::any_of(side, [&](int value) { return stretches.is_sound(value); });
  }
  return styles;
}

}  // namespace dtplan
