#include "planner/explain/module_styles.h"

#include <algorithm>

#include "planner/base/disjoint_sets.h"
#include "planner/ops/graph_builder.h"
#include "planner/sharding/splitter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// By node: whether an output other than a gradient needs it.
std::vector<bool> forward_nodes(Graph graph) {
  std::erase_if(graph.outputs, [](const GraphOutput& output) { return output.gradient_of != kNone; });
  return live_nodes(graph);
}

template <class... Primitives>
bool is_only(const Body& body) {
  return std::all_of(
      body.equations.begin() + body.input_count(), body.equations.end(),
      [](const Equation& equation) { return ((equation.as<Primitives>() != nullptr) || ...); });
}

bool infers_a_size(const Operation& operation) {
  return std::ranges::any_of(operation.arguments, [](const Argument& argument) {
    const auto* sizes = argument.value.as<Attribute::List>();
    return sizes != nullptr && std::ranges::any_of(*sizes, [](const Attribute& size) {
             return size.as<int64_t>() != nullptr && *size.as<int64_t>() == -1;
           });
  });
}

class Stretches {
 public:
  Stretches(const Model& source, int ranks, std::vector<ModuleStyle>& styles)
      : source_(source),
        graph_(source.graph),
        ranks_(ranks),
        sources_(tensor_sources(graph_)),
        tensors_(graph_.tensors.size()),
        stretches_(graph_.tensors.size()) {
    for (ModuleStyle& style : styles) {
      if (style.kind != ModuleStyle::whole) tensors_[graph_.inputs[style.input].tensor].weight_of = &style;
    }
  }

  void pair() {
    const std::vector<bool> is_forward = forward_nodes(graph_);
    for (int index = 0; index < count(graph_.nodes); ++index) {
      if (is_forward[index]) follow(graph_.nodes[index]);
    }
    for (const GraphOutput& output : graph_.outputs) {
      if (output.gradient_of == kNone) break_at(output.tensor);
    }
    for (const auto& [style, tensor] : ends_) {
      const Facts& stretch = stretch_of(tensor);
      style->is_paired = is_split(tensor) && !stretch.needs_whole && stretch.fixed_size.empty();
      if (!stretch.needs_whole) style->why_unpaired = stretch.fixed_size;
    }
  }

 private:
  /// Library code takes its sizes from its operands, and leaves views in a graph that only seem to fix them.
  /// torch.matmul and grouped-query attention expand an operand and fold its batch dims, Linear folds
  /// its rows, and matmul and Linear unfold their result.
  enum class Idiom : uint8_t { none, expanded, folded, matmul };

  struct Facts {
    AxisPlacement placement;
    Idiom idiom = Idiom::none;
    ModuleStyle* weight_of = nullptr;  ///< Also for a view or a cast of the weight.
    // Of a stretch, in its leader.
    bool needs_whole = false;  ///< However the code gave its sizes.
    std::string fixed_size;    ///< Says which op has one, if any does.
  };

  const Shape& shape_of(TensorId tensor) const { return graph_.tensors[tensor].type.shape; }
  bool is_split(TensorId tensor) const { return tensors_[tensor].placement.is_shard(); }

  AxisPlacement by_columns(TensorId tensor) const {
    const Shape& shape = shape_of(tensor);
    return AxisPlacement::sharded({count(shape) - 1, shape.back(), shape.back() / ranks_});
  }

  Shape local(Shape shape, const AxisPlacement& placement) const {
    if (placement.is_shard()) shape[placement.sub_dim.dim] /= ranks_;
    return shape;
  }

  Facts& stretch_of(TensorId tensor) { return tensors_[stretches_.leader(tensor)]; }

  void break_at(TensorId tensor) {
    if (is_split(tensor)) stretch_of(tensor).needs_whole = true;
  }

  void merge(TensorId tensor, TensorId into) {
    if (stretch_of(tensor).needs_whole) break_at(into);
    if (stretch_of(into).fixed_size.empty()) stretch_of(into).fixed_size = stretch_of(tensor).fixed_size;
    stretches_.merge(tensor, into);
  }

  void follow(const Node& node) {
    ModuleStyle* style = nullptr;
    std::vector<TensorId> split;
    for_each_read(node, [&](TensorId input) {
      if (tensors_[input].weight_of != nullptr) style = tensors_[input].weight_of;
      if (is_split(input)) split.push_back(input);
    });
    for (const TensorId input : split) merge(input, split[0]);
    if (style != nullptr && (node.body().is_view() || is_only<prim::Cast>(node.body()))) {
      for (const TensorId output : node.outputs) tensors_[output].weight_of = style;
    } else if (style != nullptr) {
      follow_module(node, *style, split);
    } else if (!split.empty()) {
      follow_op(node, split[0]);
    } else {
      for (const TensorId input : node.inputs) break_at(input);  // Its shape is read, as by zeros_like.
    }
  }

  void follow_module(const Node& node, ModuleStyle& style, const std::vector<TensorId>& split) {
    if (style.kind == ModuleStyle::rowwise && split.size() == 1 && node.body().contains<prim::Contract>() &&
        tensors_[split[0]].placement == by_columns(split[0])) {
      ends_.emplace_back(&style, split[0]);
      return;
    }
    for (const TensorId input : split) break_at(input);
    if (style.kind == ModuleStyle::rowwise) return;
    const TensorId result = node.outputs[0];
    if (const int64_t width = shape_of(result).back(); width == 0 || width % ranks_ != 0) {
      // A rowwise module takes every rank's shard to be as wide as its own.
      style.why_unpaired = fmt::format("{} ranks do not divide its {} columns", ranks_, width);
      return;
    }
    tensors_[result].placement = by_columns(result);
    tensors_[result].idiom = Idiom::matmul;
    ends_.emplace_back(&style, result);
  }

  void follow_op(const Node& node, TensorId operand) {
    const Body& body = node.body();
    std::vector<Demand> demands;
    for (int slot = 0; slot < count(node.inputs); ++slot) {
      if (body.reads[slot] && is_split(node.inputs[slot]))
        demands.push_back({slot, tensors_[node.inputs[slot]].placement});
    }
    const std::optional<Split> split = Splitter(body).split(demands);
    if (!split || !is_local(node, *split)) return break_at(operand);
    const Idiom idiom = idiom_of(node, *split, operand);
    if (!has_library_sizes(node, operand, idiom) && !gives_shards(node, *split))
      stretch_of(operand).fixed_size =
          fmt::format("the model's code gives {} a size of the whole tensor", node.operation->name);
    for (int result = 0; result < count(node.outputs); ++result) {
      tensors_[node.outputs[result]].placement = split->values[body.results[result]].held();
      tensors_[node.outputs[result]].idiom = idiom;
      merge(node.outputs[result], operand);
    }
  }

  bool is_local(const Node& node, const Split& split) const {
    const Body& body = node.body();
    for (int value = 0; value < count(body.equations); ++value) {
      const AxisPlacement& made = split.values[value].made;
      if (made.is_partial() || (made.is_shard() && body.equations[value].as<prim::Iota>() != nullptr))
        return false;
      if (value >= body.input_count() || !body.reads[value]) continue;
      // The gradient of a whole operand would be only this rank's part of it.
      const TensorId input = node.inputs[value];
      if (made != tensors_[input].placement || (!made.is_shard() && (sources_[input] & kFromWeights) != 0))
        return false;
    }
    return !split.communicates() &&
           std::ranges::all_of(body.results, [&](int value) { return split.values[value].made.is_shard(); });
  }

  Idiom idiom_of(const Node& node, const Split& split, TensorId operand) const {
    const Body& body = node.body();
    const Idiom before = tensors_[operand].idiom;
    if (body.contains<prim::Contract>()) return before == Idiom::folded ? Idiom::matmul : Idiom::none;
    if (node.is(OpKind::expand)) {
      const int dim = split.values[body.results[0]].made.sub_dim.dim;
      const bool keeps_split_dim =
          shape_of(node.outputs[0])[dim] == shape_of(operand)[tensors_[operand].placement.sub_dim.dim];
      return keeps_split_dim ? Idiom::expanded : Idiom::none;
    }
    if (is_only<prim::Cast>(body) && !body.is_view()) return before;
    return is_only<prim::Reshape, prim::Cast>(body) && before == Idiom::expanded ? Idiom::folded
                                                                                 : Idiom::none;
  }

  bool has_library_sizes(const Node& node, TensorId operand, Idiom idiom) const {
    if (infers_a_size(*node.operation)) return false;
    if (idiom == Idiom::expanded || idiom == Idiom::folded) return true;
    const Shape& made = shape_of(node.outputs[0]);
    const bool folds_rows = made.size() == 2 && shape_of(operand).size() > 2 &&
                            tensors_[operand].placement == by_columns(operand);
    return is_only<prim::Reshape>(node.body()) && made.back() == shape_of(operand).back() &&
           (folds_rows || tensors_[operand].idiom == Idiom::matmul);
  }

  /// Traces the op again on shards.
  bool gives_shards(const Node& node, const Split& split) const {
    GraphBuilder builder(source_.rules.registry);
    NodeSpec spec = spec_of(graph_, node);
    for (ResultSpec& result : spec.results) result.type.reset();
    try {
      for (const TensorId input : node.inputs) {
        const Tensor& whole = graph_.tensors[input];
        if (!builder.graph().by_name.contains(whole.name)) {
          builder.add_input(whole.name,
                            {local(whole.type.shape, tensors_[input].placement), whole.type.dtype},
                            InputKind::input);
        }
      }
      for (Argument& argument : spec.arguments)
        for_each_slot(argument.value,
                      [&](int& tensor) { tensor = builder.graph().find(graph_.tensors[tensor].name); });
      builder.add_node(spec);
    } catch (const InputError&) {
      return false;
    }
    // A shard of one head needs fewer equations than the whole, so they are compared only if they pair up.
    const Body& whole = node.body();
    const Body& traced = builder.graph().nodes.front().body();
    const auto is_shard_of = [&](int part, int value) {
      return traced.equations[part].type.shape ==
             local(whole.equations[value].type.shape, split.values[value].made);
    };
    for (int value = 0; traced.equations.size() == whole.equations.size() && value < count(whole.equations);
         ++value) {
      if (!is_shard_of(value, value)) return false;
    }
    return std::ranges::equal(traced.results, whole.results, is_shard_of);
  }

  const Model& source_;
  const Graph& graph_;
  int ranks_;
  std::vector<Sources> sources_;
  std::vector<Facts> tensors_;
  DisjointSets stretches_;  ///< Of tensors.
  std::vector<std::pair<ModuleStyle*, TensorId>> ends_;
};

/// Marks the colwise and rowwise modules between which activations can stay split `ranks` ways.
///
/// Under parallelize_module() the model's own code runs between such modules on plain local shards, and knows
/// of no mesh. So each colwise result is followed through the forward pass as the model wrote it. An op keeps
/// its stretch sound only if it needs no communication, no position and no whole parameter, and if its
/// arguments, as they were recorded, give the shapes of shards when its operands are shards. A view by
/// `(batch, -1, heads, width)` fails that: on half of the heads it halves the sequence. The modules at the
/// ends of an unsound stretch take and give whole tensors.
void pair_modules(const Model& source, int ranks, std::vector<ModuleStyle>& styles) {
  Stretches(source, ranks, styles).pair();
}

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
