#include "planner/plan/step_floor.h"

#include "planner/cost/kernel_time.h"
#include "planner/plan/device_memory.h"
#include "planner/step/passes/fp8.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

double bytes_of_update(const Graph& graph, const Recipe& recipe, const Mesh& mesh) {
  double bytes = 0;
  for (const int input : recipe.optimizer == Optimizer::none ? std::vector<int>{} : trained_inputs(graph)) {
    const TensorType& type = graph.tensors[graph.inputs[input].tensor].type;
    const double state =
        recipe.optimizer == Optimizer::adamw
            ? state_per_parameter({recipe.is_mixed}, type.dtype, Placement(mesh.axis_count()), mesh)
            : 0;
    bytes += 2 * (1 + state) * static_cast<double>(type.bytes());
  }
  return bytes;
}

}  // namespace

Nanoseconds step_floor(const ShardedStep& sharded) {
  const Graph& graph = sharded.source_model().graph;
  const Gpu gpu = running_gpu(sharded.cluster);
  const Fp8 fp8 = sharded.recipe().fp8;
  const std::vector<bool> is_fp8 =
      fp8 != Fp8::none ? fp8_matmuls(graph) : std::vector<bool>(graph.nodes.size());
  const std::vector<bool> live = live_nodes(graph);
  const std::vector<TensorId> roots = storage_roots(graph);
  struct Kind {
    bool contracts, reads_all;
    double time;
  };
  std::array<std::unordered_map<const Operation*, Kind>, 2> kinds;
  std::vector<const Kind*> makers(graph.tensors.size());
  std::vector<int64_t> crossing(graph.tensors.size());  // Bytes, into or out of a contraction.
  double time = 0, launches = 0;
  for (int index = 0; index < count(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const Body& body = node.body();
    if (!live[index] || body.is_view()) continue;
    const Kind& kind = memoized(kinds[is_fp8[index] ? 1 : 0], node.operation.get(), [&] {
      Body priced = body;
      if (is_fp8[index]) priced.fp8 = fp8;
      const bool contracts = body.contains<prim::Contract>();
      return Kind{contracts, !body.contains<prim::Gather>() && !body.contains<prim::Slice>(),
                  contracts ? least_kernel_ns(gpu, priced) : 0};
    });
    time += kind.time;
    launches += kind.contracts ? 1 : 0;
    for_each_read(node, [&](TensorId input) {
      const TensorId root = roots[input];
      if (makers[root] != nullptr && makers[root]->contracts != kind.contracts && kind.reads_all)
        crossing[root] = std::min(graph.tensors[input].type.bytes(), graph.tensors[root].type.bytes());
    });
    for (const TensorId output : node.outputs) makers[output] = &kind;
  }
  double bytes = bytes_of_update(graph, sharded.recipe(), sharded.mesh);
  for (const int64_t own : crossing) bytes += static_cast<double>(own);
  const double least = (time + bytes / gpu.memory_gb_per_s) / sharded.mesh.gpu_count() +
                       launches * 1e3 * gpu.launch_us / sharded.mesh.pipeline_size();
  constexpr double kLongestKernel = 1e14;  // The cost model caps each kernel's time at this.
  return static_cast<Nanoseconds>(std::min(least, kLongestKernel));
}

}  // namespace dtplan
