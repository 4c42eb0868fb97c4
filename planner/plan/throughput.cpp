#include "planner/plan/throughput.h"

#include <algorithm>

#include "planner/cost/kernel_time.h"
#include "planner/step/passes/microbatches.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

double contraction_flops(const Body& body) {
  double total = 0;
  std::optional<double> keys;  // Attention's first matmul makes its scores.
  for (const Equation& equation : body.equations) {
    const auto shape = [&](int operand) -> const Shape& {
      return body.equations[equation.operands[operand]].type.shape;
    };
    if (const auto* contract = equation.as<prim::Contract>()) {
      const Matmul matmul = matmul_of(*contract, shape(0), shape(1));
      total += matmul.flops();
      keys = keys.value_or(matmul.columns);
    }
  }
  return total * (body.is_attention && keys ? touched_share(body, *keys, 1) : body.dense_share);
}

}  // namespace

Throughput throughput(const Graph& source, Nanoseconds step_time, const Mesh& mesh, const Cluster& cluster) {
  Throughput result;
  if (step_time == 0) return result;
  auto items = static_cast<double>(batch_size(source));
  if (const auto batch = std::ranges::find(source.inputs, InputKind::input, &GraphInput::kind);
      batch != source.inputs.end()) {
    const TensorType& type = source.tensors[batch->tensor].type;
    result.counts_tokens = type.rank() == 2 && !is_floating(type.dtype);
    if (result.counts_tokens) items = static_cast<double>(element_count(type.shape));
  }
  const std::vector<bool> live = live_nodes(source);
  std::unordered_map<const Operation*, double> known;
  double flops = 0;
  for (int index = 0; index < count(source.nodes); ++index) {
    const Node& node = source.nodes[index];
    if (live[index])
      flops += memoized(known, node.operation.get(), [&] { return contraction_flops(node.body()); });
  }
  const double gpu_seconds = 1e-9 * static_cast<double>(step_time) * mesh.gpu_count();
  result.per_second_per_gpu = items / gpu_seconds;
  if (cluster.gpu.peak_half_tflops > 0)
    result.mfu = flops / (gpu_seconds * 1e12 * cluster.gpu.peak_half_tflops);
  return result;
}

}  // namespace dtplan
