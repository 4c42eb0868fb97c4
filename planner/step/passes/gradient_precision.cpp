#include "planner/step/passes/gradient_precision.h"

#include <algorithm>
#include <map>

#include "planner/base/hash.h"
#include "planner/step/passes/dead_code.h"
#include "planner/step/passes/rewriter.h"
#include "planner/step/passes/structure.h"

namespace dtplan {

void widen_gradients(Graph& graph, const std::vector<int>& outputs) {
  const std::vector<bool> live = live_nodes(graph);
  std::vector<int> readers(graph.tensors.size());
  for (int index = 0; index < count(graph.nodes); ++index) {
    if (live[index]) for_each_read(graph.nodes[index], [&](TensorId input) { ++readers[input]; });
  }
  for (const GraphOutput& output : graph.outputs) ++readers[output.tensor];

  std::map<std::pair<std::shared_ptr<const Operation>, int>, std::shared_ptr<const Operation>> widened;
  for (const int output : outputs) {
    std::vector<TensorId> chain;  // The gradient, back through its views to what owns the storage.
    bool has_owner = false;
    for (TensorId tensor = graph.outputs[output].tensor; !has_owner;) {
      if (readers[tensor] != 1 || graph.tensors[tensor].producer == kNone) break;
      const Node& node = graph.nodes[graph.tensors[tensor].producer];
      chain.push_back(tensor);
      has_owner = !node.body().is_view();
      if (!has_owner && node.outputs.size() > 1) break;
      if (!has_owner) tensor = node.viewed();
    }
    if (!has_owner || !is_half(graph.tensors[chain[0]].type.dtype)) continue;
    for (const TensorId tensor : chain) {
      Node& node = graph.nodes[graph.tensors[tensor].producer];
      const auto result = static_cast<int>(std::ranges::find(node.outputs, tensor) - node.outputs.begin());
      graph.tensors[tensor].type.dtype = DType::float32;
      node.operation = memoized(widened, {node.operation, result}, [&] {
        Body body = node.body();
        if (body.is_view()) {
          for (Equation& equation : body.equations) equation.type.dtype = DType::float32;
        } else {
          body.equations.push_back({prim::Cast{}, {body.results[result]}, graph.tensors[tensor].type});
          body.results[result] = count(body.equations) - 1;
        }
        return with_body(*node.operation, std::move(body));
      });
    }
  }
}

}  // namespace dtplan
