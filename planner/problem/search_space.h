#pragma once

#include <memory>
#include <vector>

#include "planner/cost/move_graph.h"
#include "planner/problem/placement_options.h"
#include "planner/step/training_step.h"

namespace dtplan {

/// The strategies of one op. Placements are indices into the operands' route tables.
struct StrategySet {
  std::vector<Nanoseconds> times;
  std::vector<bool> communicates;
  /// For each slot, then each result: its placement under each strategy. Empty for a slot that is not read.
  std::vector<std::vector<int>> placements;

  int size() const { return count(times); }
};

/// A mesh axis named ep asks for expert parallelism, so every plan splits a step's routed experts along it.
/// kNone if there is no such axis, or no such experts.
int named_expert_axis(const TrainingStep& step, const Mesh& mesh);
/// Under a framework with one method of context parallelism, the axes that split the sequence and never the
/// batch: the one named cp, and an axis ep inside it.
AxisSet context_axes(const Mesh& mesh, const Framework& framework);

/// Everything that a plan may choose from: the placements of each tensor and the strategies of each op.
/// Tensors and ops that are alike share theirs.
class SearchSpace {
 public:
  /// The arguments must outlive this.
  SearchSpace(const TrainingStep& step, const Pins& pins, const CostModel& costs, int threads,
              SplitFilter allows = nullptr, AxisGroups groups = {});

  const TrainingStep& step() const { return step_; }
  const Graph& graph() const { return graph_; }
  const Pins& pins() const { return pins_; }
  const CostModel& costs() const { return costs_; }
  const Mesh& mesh() const { return costs_.mesh(); }
  const std::vector<TensorRole>& roles() const { return step_.roles; }
  const OpOrder& op_order() const { return op_order_; }
  SplitCatalog& catalog() { return catalog_; }
  const SplitCatalog& catalog() const { return catalog_; }
  /// The node's splits along one axis, as ids in its OperationSplits.
  const std::vector<int>& splits(int node) const { return options_.splits(node); }
  bool is_narrowed() const { return options_.is_narrowed(); }

  /// These two are for inputs, outputs, and the operands of jobs; not for the views in between.
  int routes_id(TensorId tensor) const { return routes_ids_[tensor]; }
  const RouteTable& routes(TensorId tensor) const { return *routes_[routes_ids_[tensor]]; }

  /// These are for the nodes of jobs.
  int strategies_id(int node) const { return strategies_ids_[node]; }
  const StrategySet& strategies(int node) const { return strategies_[strategies_ids_[node]]; }
  Strategy strategy(int node, int index) const;

 private:
  void build_route_tables(int threads);
  void build_strategy_sets(int threads);

  StrategySet strategies_of(int node) const;

  const TrainingStep& step_;
  const Graph& graph_;
  const Pins& pins_;
  const CostModel& costs_;
  CostModel bucketed_costs_;
  OpOrder op_order_;
  SplitCatalog catalog_;
  PlacementOptions options_;
  std::vector<int> routes_ids_, strategies_ids_;
  std::vector<std::unique_ptr<RouteTable>> routes_;
  std::vector<StrategySet> strategies_;
};

}  // namespace dtplan
