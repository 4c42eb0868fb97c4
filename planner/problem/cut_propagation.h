#pragma once

#include <vector>

#include "planner/problem/op_order.h"
#include "planner/problem/split_catalog.h"

namespace dtplan {

/// Sharding propagation, as a worklist fixed point. Follows cuts (parts of dims that could be sharded) from
/// tensor to tensor through the ops' splits, both ways. This is how a matmul learns that its rows are batch x
/// sequence, and a weight that its rows are heads.
class CutPropagation {
 public:
  CutPropagation(const Graph& graph, const OpOrder& op_order, SplitCatalog& catalog);

  void add_cut(TensorId tensor, const SubDim& cut);
  void add_split(int node, int split);
  /// Runs to a fixed point.
  void spread();

  const std::vector<SubDim>& cuts(TensorId tensor) const { return cuts_[tensor]; }
  /// Ids in the node's OperationSplits.
  const std::vector<int>& splits(int node) const { return splits_[node]; }

 private:
  struct Mention {
    int node, value;
  };
  const Graph& graph_;
  SplitCatalog& catalog_;
  std::vector<std::vector<Mention>> mentions_;
  std::vector<std::vector<SubDim>> cuts_;
  std::vector<std::vector<int>> splits_;
  std::vector<std::pair<TensorId, SubDim>> pending_;
};

/// Calls `visit(tensor, value)` for each input that the node reads and for each result, with its id in the
/// body.
template <class Visit>
void for_each_operand(const Node& node, Visit&& visit) {
  const Body& body = node.body();
  for (int slot = 0; slot < body.input_count(); ++slot) {
    if (body.reads[slot]) visit(node.inputs[slot], slot);
  }
  for (int index = 0; index < count(body.results); ++index) visit(node.outputs[index], body.results[index]);
}

}  // namespace dtplan
