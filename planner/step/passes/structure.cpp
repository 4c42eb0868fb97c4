#include "planner/step/passes/structure.h"

#include <algorithm>
#include <numeric>

#include "planner/base/hash.h"

namespace dtplan {
namespace {

/// Some consecutive nodes of the forward pass, with at least one layer: a contraction that reads a weight.
struct Stretch {
  int begin;
  uint64_t layers;  ///< A hash of them.
};

/// By forward node: how many activations are made up to it and read after it.
std::vector<int> activations_in_flight(const Graph& graph, const std::vector<Sources>& sources, int end) {
  const std::vector<TensorId> roots = storage_roots(graph);
  std::vector<int> last_reader(graph.tensors.size(), kNone);
  std::vector<int> heavy_before(end + 1);
  for (int index = 0; index < end; ++index) {
    for_each_read(graph.nodes[index], [&](TensorId input) { last_reader[roots[input]] = index; });
    heavy_before[index + 1] = heavy_before[index] + (is_heavy(graph.nodes[index].body()) ? 1 : 0);
  }
  // What many layers read, such as an encoder's output, is kept in any case, and so does not count. A
  // lifetime is long if it passes both an eighth of the heavy ops and 12, which is more than a decoder layer
  // has.
  const int longest = std::max(12, heavy_before[end] / 8);
  std::vector<int> in_flight(end + 1);
  for (TensorId tensor = 0; tensor < count(graph.tensors); ++tensor) {
    const int made = graph.tensors[tensor].producer;
    const int last = last_reader[tensor];
    if (made == kNone || last == kNone || sources[tensor] != kActivation ||
        heavy_before[last] - heavy_before[made] > longest)
      continue;
    ++in_flight[made];
    --in_flight[last];
  }
  std::partial_sum(in_flight.begin(), in_flight.end(), in_flight.begin());
  return in_flight;
}

std::vector<Stretch> stretches_of(const Graph& graph, int end) {
  const std::vector<Sources> sources = tensor_sources(graph);
  const std::vector<int> in_flight = activations_in_flight(graph, sources, end);
  const bool has_weights = std::ranges::count(sources, kFromWeights) > 0;
  std::vector<Stretch> stretches;
  int begin = 0;
  for (int index = 0; index < end; ++index) {
    const Node& node = graph.nodes[index];
    bool reads_weight = !has_weights;
    for_each_read(node,
                  [&](TensorId input) { reads_weight = reads_weight || sources[input] == kFromWeights; });
    if (reads_weight && is_heavy(node.body())) {
      if (stretches.empty() || stretches.back().begin != begin) stretches.push_back({begin, 0});
      stretches.back().layers = mix(stretches.back().layers, Hash{}(node.body().result_type(0).shape));
    }
    if (in_flight[index] <= 1) begin = index + 1;
  }
  return stretches;
}

/// The length and the number of the repeats that cover the most stretches from `first` on.
std::pair<int, int> repeats_at(const std::vector<Stretch>& stretches, int first, int end) {
  // A transformer's layer is two stretches, attention and an MLP, so this covers patterns of up to four
  // layers.
  constexpr int kLongestPeriod = 8;
  std::pair best(1, 1);
  for (int period = 1; period <= kLongestPeriod; ++period) {
    int covered = period;
    while (first + covered < end &&
           stretches[first + covered].layers == stretches[first + covered - period].layers)
      ++covered;
    const int times = covered / period;
    if (times > 1 && times * period > best.first * best.second + (best.second > 1 ? period - 1 : 0))
      best = {period, times};
  }
  return best;
}

bool has_needed_result(const Node& node, const std::vector<bool>& needed) {
  return std::ranges::any_of(node.outputs, [&](TensorId output) { return needed[output]; });
}

}  // namespace

std::vector<Sources> value_sources(const Node& node, const std::vector<Sources>& of_tensors) {
  const Body& body = node.body();
  std::vector<Sources> sources(body.equations.size());
  for (int value = 0; value < count(sources); ++value) {
    if (value < body.input_count() && body.reads[value]) sources[value] = of_tensors[node.inputs[value]];
    for (const int operand : body.equations[value].operands) sources[value] |= sources[operand];
  }
  return sources;
}

std::vector<Sources> tensor_sources(const Graph& graph) {
  const bool has_parameters = std::ranges::count(graph.inputs, InputKind::parameter, &GraphInput::kind) > 0;
  std::vector<Sources> sources(graph.tensors.size());
  for (const GraphInput& input : graph.inputs) {
    if (input.kind == InputKind::parameter) sources[input.tensor] = kFromWeights;
    if (input.kind == InputKind::input) sources[input.tensor] = has_parameters ? kFromBatch : kActivation;
  }
  for (const Node& node : graph.nodes) {
    const std::vector<Sources> inside = value_sources(node, sources);
    for (int result = 0; result < count(node.outputs); ++result)
      sources[node.outputs[result]] = inside[node.body().results[result]];
  }
  return sources;
}

std::vector<TensorId> storage_roots(const Graph& graph) {
  std::vector<TensorId> roots(graph.tensors.size());
  std::iota(roots.begin(), roots.end(), 0);
  for (const Node& node : graph.nodes) {
    if (!node.body().is_view()) continue;
    for (const TensorId output : node.outputs) roots[output] = roots[node.viewed()];
  }
  return roots;
}

bool has_gradients(const Graph& graph) {
  return std::ranges::any_of(graph.outputs,
                             [](const GraphOutput& output) { return output.gradient_of != kNone; });
}

void mark_phases(Graph& graph) {
  if (!has_backward_pass(graph)) return;
  const auto is_update = [&](int node) { return node != kNone && graph.nodes[node].phase == Phase::update; };
  int last_forward = kNone;
  for (const GraphOutput& output : graph.outputs) {
    const int producer = graph.tensors[output.tensor].producer;
    if (output.placed_like() == kNone && !is_update(producer))
      last_forward = std::max(last_forward, producer);
  }
  for (int index = last_forward + 1; index < count(graph.nodes) && !is_update(index); ++index)
    graph.nodes[index].phase = Phase::backward;
}

bool is_heavy(const Body& body) {
  return body.contains<prim::Contract>() || body.contains<prim::Route>() || body.contains<prim::Custom>() ||
         body.contains<prim::Opaque>() || body.contains<prim::Linalg>() || body.contains<prim::Sort>();
}

bool is_fusible(const Node& node, const std::vector<Sources>& sources) {
  const Body& body = node.body();
  // A chain is all ragged or not at all.
  if (node.is(OpKind::dispatch) || node.is(OpKind::combine)) return false;
  if (is_heavy(body) || body.contains<prim::Random>() || body.contains<prim::Scan>() ||
      node.is(OpKind::redistribute))
    return false;
  // An embedding and its gradient end in a collective of their own when the table is sharded.
  return std::ranges::none_of(body.equations, [&](const Equation& equation) {
    if (const auto* scatter = equation.as<prim::Scatter>()) return scatter->combine.has_value();
    return equation.as<prim::Gather>() != nullptr && equation.operands[0] < body.input_count() &&
           sources[node.inputs[equation.operands[0]]] == kFromWeights;
  });
}

Blocks find_blocks(const Graph& graph) {
  const auto end = static_cast<int>(
      std::ranges::find_if(graph.nodes, [](const Node& node) { return node.phase != Phase::forward; }) -
      graph.nodes.begin());
  const std::vector<Stretch> stretches = stretches_of(graph, end);
  Blocks blocks{std::vector<int>(graph.nodes.size(), kNone)};
  // The backward pass starts with the last stretch, so recomputing that would save nothing.
  for (int first = 0; first < count(stretches) - 1;) {
    const auto [period, times] = repeats_at(stretches, first, count(stretches) - 1);
    for (int time = 0; time < times; ++time, first += period) {
      std::fill(blocks.of_node.begin() + stretches[first].begin,
                blocks.of_node.begin() + stretches[first + period].begin, blocks.count++);
    }
  }
  return blocks;
}

std::vector<bool> needed_tensors(const Graph& graph) {
  std::vector<bool> needed(graph.tensors.size());
  for (const GraphOutput& output : graph.outputs) needed[output.tensor] = true;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (has_needed_result(*node, needed)) for_each_read(*node, [&](TensorId input) { needed[input] = true; });
  }
  return needed;
}

std::vector<bool> live_nodes(const Graph& graph) {
  const std::vector<bool> needed = needed_tensors(graph);
  std::vector<bool> live;
  for (const Node& node : graph.nodes) live.push_back(has_needed_result(node, needed));
  return live;
}

}  // namespace dtplan
