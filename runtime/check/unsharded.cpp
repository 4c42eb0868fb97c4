#include "runtime/check/unsharded.h"

#include <algorithm>

#include "planner/step/passes/dead_code.h"
#include "planner/step/training_step.h"

namespace dtplan::runtime {

Plan unsharded_plan(const Plan& plan) {
  const Graph& graph = plan.graph();
  const auto whole = [](size_t tensors) { return std::vector<Placement>(tensors, Placement(1)); };
  Plan single{Model{graph}, Mesh({{"rank", 1}}), plan.cluster};
  single.source = plan.source;
  single.inputs = whole(graph.inputs.size());
  single.outputs = whole(graph.outputs.size());
  const std::vector<bool> live = live_nodes(graph);
  for (int index = 0; index < count(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (live[index])
      single.instructions.push_back({Instruction::Op{
          index, {whole(node.inputs.size()), whole(node.outputs.size())}, node.body().is_view()}});
  }
  for (int index = 0; index < count(graph.outputs); ++index)
    single.instructions.push_back({Instruction::Output{index}});
  return single;
}

Plan reference_plan(const Plan& plan, bool with_update) {
  if (!plan.source) return unsharded_plan(plan);
  const bool draws = std::ranges::any_of(
      plan.graph().nodes, [](const Node& node) { return node.body().contains<prim::Random>(); });
  const Recipe recipe{with_update ? plan.recipe.optimizer : Optimizer::none, plan.recipe.is_mixed, false,
                      draws ? plan.recipe.microbatches : 1};
  return unsharded_plan(blank_plan(*plan.source, recipe, plan.mesh, plan.cluster));
}

}  // namespace dtplan::runtime
