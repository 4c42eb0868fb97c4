#include "planner/search/layers.h"

#include <algorithm>

#include "planner/cost/cost_model.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// A transformer's layer that is like no other is found as two blocks, of which the second is its MLP.
void join_blocks_without_attention(const Graph& graph, Blocks& blocks) {
  std::vector<bool> attends(blocks.count);
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    if (blocks.of_node[index] != kNone && graph.nodes[index].body().is_attention)
      attends[blocks.of_node[index]] = true;
  }
  if (2 * std::ranges::count(attends, true) < blocks.count) return;
  for (int& block : blocks.of_node) {
    if (block > 0 && !attends[block] && attends[block - 1]) --block;
  }
}

}  // namespace

std::vector<int> layer_starts(const Model& model, bool is_fine) {
  const Graph& graph = model.graph;
  Blocks blocks = find_blocks(graph);
  const std::vector<bool> live = live_nodes(graph);
  if (!is_fine) join_blocks_without_attention(graph, blocks);
  std::vector<int> starts = {0};
  bool is_due = false;
  for (int index = 0, block = kNone; index < count(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (node.phase != Phase::forward || count(starts) == kMaxStages) break;
    // Ragged rows stay in the stage of their router.
    is_due = is_due || (is_fine ? live[index] && is_heavy(node.body()) && !node.is(OpKind::expert_matmul)
                                : std::exchange(block, blocks.of_node[index]) != blocks.of_node[index]);
    if (node.origin == kNone || !std::exchange(is_due, false)) continue;
    starts.push_back(std::max(node.origin, starts.back()));
  }
  // A first block that is unlike the next, with no weight before it, is the embedding: a ViT's convolution.
  if (is_fine || blocks.count < 2 ||
      std::ranges::count(blocks.of_node, 0) * 2 > std::ranges::count(blocks.of_node, 1))
    return starts;
  const std::vector<Sources> sources = tensor_sources(graph);
  const auto first = graph.nodes.begin() + (std::ranges::find(blocks.of_node, 0) - blocks.of_node.begin());
  const auto reads_weights = [&](const Node& node) { return sources[node.outputs[0]] == kActivation; };
  if (starts.size() > 2 && std::none_of(graph.nodes.begin(), first, reads_weights))
    starts.erase(starts.begin() + 1);
  return starts;
}

namespace {

double stored_bytes(const TensorType& type) {
  return static_cast<double>(type.bytes()) * type.ragged.density();
}

void add_state(const TrainingStep& step, const std::vector<bool>& is_expert, const std::vector<int>& last_use,
               std::vector<LayerSize>& sizes) {
  const Graph& graph = step.graph();
  const auto state_of = [&](TensorId parameter) -> LayerSize::State& {
    LayerSize& size = sizes[step.stages->stage_of_tensor[parameter]];
    return is_expert[parameter] ? size.experts : size.dense;
  };
  const auto bytes = [&](TensorId tensor) { return stored_bytes(graph.tensors[tensor].type); };
  for (const GraphInput& input : graph.inputs) {
    if (input.kind == InputKind::parameter && last_use[input.tensor] != kNone)
      state_of(input.tensor).weights += bytes(input.tensor);
  }
  for (const GraphOutput& output : graph.outputs) {
    if (output.gradient_of != kNone)
      state_of(graph.inputs[output.gradient_of].tensor).gradients += bytes(output.tensor);
    if (!replaces_input(graph, output)) continue;
    const Node& update = graph.nodes[graph.tensors[output.tensor].producer];
    LayerSize::State& state = state_of(update.inputs[1]);
    output.tensor == update.outputs[0] ? state.gradients += bytes(update.inputs[0])
                                       : state.optimizer += bytes(output.tensor);
  }
}

void add_activations(const TrainingStep& step, const std::vector<int>& last_use,
                     std::vector<LayerSize>& sizes) {
  const Graph& graph = step.graph();
  const Stages& stages = *step.stages;
  std::vector<double> change(graph.nodes.size() + 1);
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    const int producer = graph.tensors[tensor].producer;
    if (producer == kNone || last_use[tensor] == kNone || step.roles[tensor] != TensorRole::activation)
      continue;
    const double bytes = stored_bytes(graph.tensors[tensor].type);
    const int made_in = stages.segment_of_node[producer];
    const bool is_sent = graph.nodes[producer].is(OpKind::send);
    if (is_sent && pass_of(made_in) == Pass::forward) sizes[stage_of(made_in)].sent += bytes;
    if (pass_of(made_in) == Pass::forward &&
        pass_of(stages.segment_of_node[last_use[tensor]]) != Pass::forward) {
      sizes[stages.stage_of_tensor[tensor]].saved += bytes;
    } else if (!is_sent) {
      if (pass_of(made_in) == Pass::backward && stages.segment_of_node[last_use[tensor]] > made_in)
        sizes[stage_of(made_in)].deferred += bytes;
      change[producer] += bytes;
      change[last_use[tensor] + 1] -= bytes;
    }
  }
  double held = 0;
  for (int index = 0; index < count(graph.nodes); ++index) {
    double& most = sizes[stage_of(stages.segment_of_node[index])].transient;
    most = std::max(most, held += change[index]);
  }
}

}  // namespace

std::vector<LayerSize> layer_sizes(const TrainingStep& step, const Cluster& cluster) {
  const Graph& graph = step.graph();
  const CostModel costs(Mesh({{"rank", 1}}), cluster);
  const std::vector<bool> live = live_nodes(graph);
  const std::vector<Sources> sources = tensor_sources(graph);
  std::vector<LayerSize> sizes(step.stages->timetable.stages());
  std::unordered_map<const Operation*, Nanoseconds> times;
  std::vector<int> last_use(graph.tensors.size(), kNone);
  std::vector<bool> is_expert(graph.tensors.size());
  for (int index = 0; index < count(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (!live[index] || node.body().is_view()) continue;
    const int segment = step.stages->segment_of_node[index];
    LayerSize& size = sizes[stage_of(segment)];
    for_each_read(node, [&](TensorId input) {
      last_use[step.roots[input]] = index;
      if (sources[input] != kFromWeights || pass_of(segment) != Pass::forward || !is_heavy(node.body()))
        return;
      ++size.matmuls;
      is_expert[step.roots[input]] = node.is(OpKind::expert_matmul);
    });
    for (const TensorId output : node.outputs) last_use[output] = index;
    if (node.is(OpKind::dispatch) &&
        (!size.routed || node.body().result_type(0).bytes() > size.routed->bytes()))
      size.routed = graph.tensors[node.outputs[0]].type;
    if (pass_of(segment) == Pass::update || node.is(OpKind::send)) continue;
    ++size.ops[static_cast<int>(pass_of(segment))];
    size.compute[static_cast<int>(pass_of(segment))] +=
        static_cast<double>(memoized(times, node.operation.get(), [&] {
          const ShardedBody whole{
              std::vector<ShardedBody::Entry>(node.body().equations.size(), {Placement(1)})};
          return costs.op_cost(node.body(), whole).compute;
        }));
  }
  add_state(step, is_expert, last_use, sizes);
  add_activations(step, last_use, sizes);
  return sizes;
}

}  // namespace dtplan
