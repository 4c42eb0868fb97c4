#include "planner/search/presets/weight_roles.h"

#include <algorithm>

#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

bool shards_a_result(const Body& body, const Split& split) {
  return std::ranges::any_of(body.results, [&](int result) { return split.values[result].made.is_shard(); });
}

std::vector<TensorId> parameters_of(const Graph& graph) {
  std::vector<TensorId> parameters(graph.tensors.size(), kNone);
  for (const GraphInput& input : graph.inputs) {
    if (input.kind == InputKind::parameter) parameters[input.tensor] = input.tensor;
  }
  for (const GraphOutput& output : graph.outputs) {
    const int producer = graph.tensors[output.tensor].producer;
    if (producer == kNone || output.placed_like() == kNone) continue;
    const Node& node = graph.nodes[producer];
    const TensorId parameter = parameters[graph.inputs[output.placed_like()].tensor];
    if (node.operation->accumulates) parameters[output.tensor] = parameter;
    if (graph.holds_update && parameter != kNone) parameters[output.tensor] = parameter;
    if (node.phase != Phase::update || output.tensor != node.outputs[0] || graph.holds_update) continue;
    // An update has an operand for each of its results, after the gradient.
    parameters[node.inputs[0]] = parameters[output.tensor] = parameter;
    for (size_t state = 1; state < node.outputs.size(); ++state)
      parameters[node.inputs[1 + state]] = parameter;
  }
  // In a graph's own update, all that leads to a parameter's new value and has its shape goes with it.
  for (auto node = graph.nodes.rbegin();
       graph.holds_update && node != graph.nodes.rend() && node->phase == Phase::update; ++node) {
    const auto known =
        std::ranges::find_if(node->outputs, [&](TensorId one) { return parameters[one] != kNone; });
    if (known == node->outputs.end()) continue;
    const auto adopt = [&](TensorId tensor) {
      if (parameters[tensor] == kNone && graph.tensors[tensor].type.shape == graph.tensors[*known].type.shape)
        parameters[tensor] = parameters[*known];
    };
    for_each_read(*node, adopt);
    std::ranges::for_each(node->outputs, adopt);
  }
  return parameters;
}

}  // namespace

WeightRoles::WeightRoles(SearchSpace& space)
    : space_(space),
      batch_(space.graph(), space.op_order(), space.catalog()),
      experts_(batch_),
      is_parameter_(space.graph().tensors.size()),
      parameter_of_(parameters_of(space.graph())),
      column_dims_(is_parameter_.size()) {
  const Graph& graph = space.graph();
  for (const Node& node : graph.nodes) {
    if (graph.is_compiled && node.body().is_view() && node.body().contains<prim::Slice>() &&
        node.body().result_type(0).shape[0] == 1 && node.body().equations[0].type.shape[0] > 1)
      scanned_.insert(node.viewed());
  }
  for (const GraphInput& input : graph.inputs) {
    const Shape& shape = graph.tensors[input.tensor].type.shape;
    is_parameter_[input.tensor] = input.kind == InputKind::parameter;
    if (const int dim = sample_dim(input.tensor);
        input.kind == InputKind::input && dim < count(shape) && shape[dim] > 1)
      batch_.add_cut(input.tensor, SubDim::whole(shape, dim));
  }
  // Micro-batches are interleaved, so a cut of the whole batch does not reach them.
  for (const Node& node : graph.nodes) {
    if (!node.is(OpKind::take_microbatch)) continue;
    const Shape& shape = graph.tensors[node.outputs[0]].type.shape;
    if (shape[0] > 1) batch_.add_cut(node.outputs[0], SubDim::whole(shape, 0));
  }
  batch_.spread();
  const std::vector<Sources> sources = tensor_sources(graph);
  for (int node = 0; node < count(graph.nodes); ++node) {
    if (!space.op_order().is_live(node)) continue;
    const Node& op = graph.nodes[node];
    const OpKind kind = op.operation->traits.kind;
    const bool multiplies = op.body().contains<prim::Contract>() && kind != OpKind::convolution &&
                            kind != OpKind::transposed_convolution;
    for_each_read(op, [&](TensorId input) {
      const bool is_stack = multiplies && graph.tensors[input].type.rank() == 3;
      if (sources[input] == kFromWeights && (is_stack || kind == OpKind::dispatch)) note_experts(input);
    });
    if (kind == OpKind::dispatch || kind == OpKind::expert_matmul) continue;
    // A table of positions is looked up alike for every sample, and stays whole.
    const bool is_layer = graph.nodes[node].body().contains<prim::Contract>() ||
                          (graph.nodes[node].body().contains<prim::Gather>() &&
                           sources[graph.nodes[node].outputs[0]] == kActivation);
    if (const Split* split = is_layer ? choose_weight_split(node) : nullptr) assign(node, *split);
    follow_columns(node);
  }
  experts_.spread();
}

/// They may be a view or a cast of the parameter.
void WeightRoles::note_experts(TensorId weights) {
  const Graph& graph = space_.graph();
  const int rank = graph.tensors[weights].type.rank();
  while (graph.tensors[weights].producer != kNone) {
    const Node& producer = graph.nodes[graph.tensors[weights].producer];
    if (std::ranges::count(producer.body().reads, true) != 1) return;
    weights = producer.viewed();
  }
  // A matrix that is broadcast over a batch has no experts.
  const Shape& shape = graph.tensors[weights].type.shape;
  if (count(shape) != rank || shape[0] < 2) return;
  of_experts_.insert(weights);
  experts_.add_cut(weights, SubDim::whole(shape, 0));
}

const Split* WeightRoles::batch_split(int node) const {
  const Body& body = space_.graph().nodes[node].body();
  const Split* found = nullptr;
  for (const int id : batch_.splits(node)) {
    const Split& split = space_.catalog().of(node)[id];
    if (shards_a_result(body, split) && !split.communicates()) return &split;
    // Splitting the table of a look-up is not data parallelism, even if the table is the batch.
    if (found == nullptr && !body.contains<prim::Gather>()) found = &split;
  }
  return found;
}

bool WeightRoles::may_store_along(TensorId parameter, int dim, AxisSet axes) const {
  if (dim == 0 && scanned_.contains(parameter)) return false;
  return !space_.costs().framework().is_annotated ||
         space_.graph().tensors[parameter].type.shape[dim] % space_.mesh().group_size(axes) == 0;
}

int WeightRoles::parallel_dim(TensorId parameter) const {
  const auto found = parallel_dims_.find(parameter);
  return found == parallel_dims_.end() ? kNone : found->second;
}

int WeightRoles::parallel_dim_in_view(TensorId tensor) const {
  const int dim = parallel_dim(space_.op_order().root(tensor));
  return dim == kNone ? kNone : dim_in_view(tensor, dim);
}

int WeightRoles::dim_in_view(TensorId tensor, int root_dim) const {
  const Graph& graph = space_.graph();
  SubDim cut = SubDim::whole(graph.tensors[space_.op_order().root(tensor)].type.shape, root_dim);
  if (cut.size() < 2) return kNone;
  for (const OpOrder::ViewStep& view : space_.op_order().views(tensor)) {
    const Body& body = graph.nodes[view.node].body();
    OperationSplits& splits = space_.catalog().of(view.node);
    const int id = splits.sharding(body.first_read_slot(), cut);
    if (id == OperationSplits::kIllegal) return kNone;
    cut = splits[id].values[body.results[view.result]].made.sub_dim;
  }
  return cut.dim;
}

const Split* WeightRoles::choose_weight_split(int node) const {
  const Node& op = space_.graph().nodes[node];
  const Body& body = op.body();
  const bool multiplies = body.contains<prim::Contract>();
  int weight = 0;
  while (weight < body.input_count() &&
         !(is_parameter(op.inputs[weight]) && body.equations[weight].type.rank() >= 2))
    ++weight;
  if (weight == body.input_count() || parallel_dims_.contains(space_.op_order().root(op.inputs[weight])))
    return nullptr;

  const Split* by_columns = nullptr;
  for (const int id : space_.splits(node)) {
    const Split& split = space_.catalog().of(node)[id];
    const AxisPlacement& own = split.values[weight].made;
    if (!own.is_shard() || own.sub_dim != SubDim::whole(body.equations[weight].type.shape, own.sub_dim.dim))
      continue;
    bool splits_activation = false;
    for (int slot = 0; slot < body.input_count(); ++slot) {
      const AxisPlacement& other = split.values[slot].made;
      if (is_parameter(op.inputs[slot]) || !other.is_shard()) continue;
      if ((column_dims_[op.inputs[slot]] >> other.sub_dim.dim & 1) != 0) return &split;
      splits_activation = true;
    }
    if (!splits_activation && by_columns == nullptr && shards_a_result(body, split) == multiplies)
      by_columns = &split;
  }
  return by_columns;
}

void WeightRoles::assign(int node, const Split& split) {
  for_each_operand(space_.graph().nodes[node], [&](TensorId tensor, int value) {
    const AxisPlacement& made = split.values[value].made;
    if (!made.is_shard()) return;
    if (space_.graph().tensors[tensor].producer == node) column_dims_[tensor] |= 1U << made.sub_dim.dim;
    if (!is_parameter(tensor)) return;
    const TensorId root = space_.op_order().root(tensor);
    for (int dim = 0; dim < space_.graph().tensors[root].type.rank(); ++dim) {
      if (dim_in_view(tensor, dim) == made.sub_dim.dim) parallel_dims_.emplace(root, dim);
    }
  });
}

void WeightRoles::follow_columns(int node) {
  const Node& op = space_.graph().nodes[node];
  if (std::ranges::none_of(op.inputs, [&](TensorId input) { return column_dims_[input] != 0; })) return;
  for (const int id : space_.splits(node)) {
    const Split& split = space_.catalog().of(node)[id];
    bool follows = false;
    for (int slot = 0; slot < count(op.inputs); ++slot) {
      const AxisPlacement& made = split.values[slot].made;
      follows = follows || (made.is_shard() && (column_dims_[op.inputs[slot]] >> made.sub_dim.dim & 1) != 0);
    }
    if (!follows || split.communicates()) continue;
    for (int result = 0; result < count(op.outputs); ++result) {
      const AxisPlacement& made = split.values[op.body().results[result]].made;
      if (made.is_shard()) column_dims_[op.outputs[result]] |= 1U << made.sub_dim.dim;
    }
  }
}

}  // namespace dtplan
