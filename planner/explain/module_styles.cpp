#include "planner/explain/module_styles.h"

#include <algorithm>

#include "planner/explain/module_pairs.h"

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

/// In a graph that names no module, a weight stands for its own.
bool is_weight_of_module(const PlanIndex& index, TensorId weight) {
  const auto has_module = [&](const GraphInput& input) {
    return input.kind == InputKind::parameter && !index.module(input.tensor).empty();
  };
  return index.label(weight).ends_with(".weight") || std::ranges::none_of(index.graph().inputs, has_module);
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
           has_axis(index.program().commands[move].as<Instruction::Redistribution>()->move.axes, axis);
  };
  // A Linear's weight is [out, in], and an Embedding's [rows, out].
  const int result_dim = looks_up ? 1 : 0;
  if (!stored.is_shard() || std::ranges::any_of(index.moves_of(weight), moves_along)) {
    style.refusal = "the plan stores it in one placement and splits it in another";
  } else if (std::ranges::count_if(index.readers_of(weight), is_forward) > 1) {
    style.refusal = "several ops share it, as tied modules do";
  } else if (index.graph().tensors[weight].type.rank() != 2 ||
             !(looks_up || body.contains<prim::Contract>()) ||
             (stored.sub_dim.dim == result_dim) != splits_result || !is_weight_of_module(index, weight)) {
    style.refusal = "it is not the weight of a Linear or an Embedding";
  } else if (!index.module(weight).empty() && index.computing_node(command)->module != index.module(weight)) {
    style.refusal = "the model uses it without calling its module";
  } else {
    style.kind = splits_result ? ModuleStyle::colwise : ModuleStyle::rowwise;
  }
}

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
  pair_modules(index.plan().source_model(), index.plan().mesh.size(styles.axis), styles.weights);
  return styles;
}

}  // namespace dtplan
