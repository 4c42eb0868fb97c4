#include "planner/step/passes/fp8.h"

#include <algorithm>
#include <map>
#include <set>

#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

/// Equal for a weight, its transpose and its gradient.
Shape sorted_sizes(Shape shape) {
  std::erase(shape, 1);
  std::ranges::sort(shape);
  return shape;
}

/// With a shorter side, as a router has, the casts cost more than they save. Tensor cores need multiples
/// of 16.
constexpr int64_t kLeastFp8Side = 512, kFp8Multiple = 16;

bool suits_fp8(const TensorType& weight) {
  const auto suits = [](int64_t size) { return size >= kLeastFp8Side && size % kFp8Multiple == 0; };
  return is_half(weight.dtype) && (weight.rank() == 2 || weight.rank() == 3) &&
         suits(weight.shape.end()[-1]) && suits(weight.shape.end()[-2]);
}

}  // namespace

std::vector<bool> fp8_matmuls(const Graph& graph) {
  const std::vector<Sources> sources = tensor_sources(graph);
  const auto multiplies = [](const Node& node) {
    return node.body().contains<prim::Contract>() && !node.body().is_attention;
  };
  const auto weight_of = [&](const Node& node) {
    const TensorType* weight = nullptr;
    for_each_read(node, [&](TensorId input) {
      if (sources[input] == kFromWeights && graph.tensors[input].type.rank() > 1)
        weight = &graph.tensors[input].type;
    });
    return weight;
  };
  std::set<Shape> layers, tables;
  for (const Node& node : graph.nodes) {
    const TensorType* weight = node.phase == Phase::forward ? weight_of(node) : nullptr;
    if (weight == nullptr) continue;
    if (multiplies(node) && suits_fp8(*weight)) layers.insert(sorted_sizes(weight->shape));
    // A head is as large as an embedding.
    if (node.body().contains<prim::Gather>() && !multiplies(node)) tables.insert(sorted_sizes(weight->shape));
  }
  std::vector<bool> chosen;
  for (const Node& node : graph.nodes) {
    const TensorType* weight = weight_of(node);
    const Shape sizes = multiplies(node)
                            ? sorted_sizes((weight != nullptr ? *weight : node.body().result_type(0)).shape)
                            : Shape{};
    chosen.push_back((weight != nullptr || node.phase == Phase::backward) && layers.contains(sizes) &&
                     !tables.contains(sizes));
  }
  return chosen;
}

void mark_fp8(Graph& graph, Fp8 recipe) {
  const std::vector<bool> chosen = fp8_matmuls(graph);
  if (std::ranges::count(chosen, true) == 0) {
    throw InputError(
        "no matmul would run in fp8: that takes a 16-bit weight whose sides are multiples of {}, and at "
        "least {}; leave out --fp8",
        kFp8Multiple, kLeastFp8Side);
  }
  const std::vector<Sources> sources = tensor_sources(graph);
  std::map<std::pair<std::shared_ptr<const Operation>, int>, std::shared_ptr<const Operation>> marked;
  for (size_t index = 0; index < chosen.size(); ++index) {
    if (!chosen[index]) continue;
    Node& node = graph.nodes[index];
    int weight = kNone;
    // Scales by row differ between the passes, so they are found at each use.
    for (int slot = 0; slot < count(node.inputs) && recipe != Fp8::rowwise; ++slot) {
      if (sources[node.inputs[slot]] == kFromWeights && graph.tensors[node.inputs[slot]].type.rank() > 1)
        weight = slot;
    }
    node.operation = memoized(marked, {node.operation, weight}, [&] {
      Body body = node.body();
      body.fp8 = recipe;
      body.cast_slot = weight;
      return with_body(*node.operation, std::move(body));
    });
  }
}

std::vector<bool> saved_for_fp8(const Graph& graph) {
  const std::vector<TensorId> roots = storage_roots(graph);
  std::vector<bool> is_saved(graph.tensors.size()), has_other_use(is_saved);
  for (const Node& node : graph.nodes) {
    if (node.phase == Phase::forward || node.body().is_view()) continue;
    for_each_read(node, [&](TensorId input) {
      (node.body().fp8 != Fp8::none ? is_saved : has_other_use)[roots[input]] = true;
    });
  }
  for (size_t tensor = 0; tensor < is_saved.size(); ++tensor) {
    const int producer = graph.tensors[tensor].producer;
    is_saved[tensor] = is_saved[tensor] && !has_other_use[tensor] && producer != kNone &&
                       graph.nodes[producer].phase == Phase::forward;
  }
  return is_saved;
}

}  // namespace dtplan
