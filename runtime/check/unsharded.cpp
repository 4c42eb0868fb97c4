#include "runtime/check/unsharded.h"

#include <algorithm>

#include "planner/step/passes/structure.h"
#include "planner/step/training_step.h"

namespace dtplan::runtime {

Program unsharded_program(const StepPtr& step, const Cluster& cluster) {
  const Graph& graph = step->graph();
  const auto whole = [](size_t tensors) { return std::vector<Placement>(tensors, Placement(1)); };
  Plan single{{step, Mesh({{"rank", 1}}), cluster}};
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
  return lower(single);
}

Program reference_program(const Program& program, bool with_update) {
  const bool draws = std::ranges::any_of(
      program.graph().nodes, [](const Node& node) { return node.body().contains<prim::Random>(); });
  const Recipe& own = program.recipe();
  Recipe recipe{with_update ? own.optimizer : Optimizer::none, own.is_mixed};
  if (draws || own.balances_microbatches) {
    recipe.microbatches = own.microbatches;
    recipe.balances_microbatches = own.balances_microbatches;
    if (own.microbatches > 1) recipe.expert_imbalance = own.expert_imbalance;  // A sort cannot be split.
  }
  return unsharded_program(with_recipe(program.step, recipe), program.cluster);
}

}  // namespace dtplan::runtime
