#pragma once

#include <array>
#include <deque>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/sharding/sharded_body.h"

namespace dtplan {

/// Says whether a split may be used. It must allow the replicated one. Null allows all.
using SplitFilter = bool (*)(const Body&, const Split&);

/// The splits of one operation that have been asked for, each derived once and given an id.
class OperationSplits {
 public:
  static constexpr int kIllegal = -1;
  static constexpr int kReplicated = 0;

  explicit OperationSplits(const Body& body, SplitFilter allows = nullptr);

  const Splitter& splitter() const { return splitter_; }
  const Split& operator[](int id) const { return splits_[id]; }

  /// The split that shards `value` on `sub_dim`, or kIllegal.
  int sharding(int value, const SubDim& sub_dim);
  /// The splits that take some of the inputs in `slots` as partials: any few, or else one or all.
  const std::vector<int>& carrying_some_of(const std::vector<int>& slots, const Reduction& reduction);
  /// The split that runs only at one coordinate of the axis.
  int only_at(int coordinate) { return add(splitter_.split({{0, AxisPlacement::only_at(coordinate)}})); }
  /// The splits that shard a whole dim of any value, inner ones included.
  const std::vector<int>& of_whole_dims();
  /// See view_strategy().
  const std::optional<Strategy>& through_view(const Placement& input, const Mesh& mesh);

 private:
  int add(std::optional<Split> split);

  Splitter splitter_;
  SplitFilter allows_;
  std::deque<Split> splits_;
  HashMap<std::array<int64_t, 4>, int> by_shard_;
  HashMap<std::vector<double>, std::vector<int>> by_partials_;
  std::optional<std::vector<int>> of_whole_dims_;
  HashMap<Placement, std::optional<Strategy>> view_strategies_;
};

/// One OperationSplits for each distinct operation of a graph.
class SplitCatalog {
 public:
  explicit SplitCatalog(const Graph& graph, SplitFilter allows = nullptr);

  int operation_id(int node) const { return operation_ids_[node]; }
  OperationSplits& of(int node) { return operations_[operation_ids_[node]]; }
  const OperationSplits& of(int node) const { return operations_[operation_ids_[node]]; }

 private:
  std::deque<OperationSplits> operations_;
  std::vector<int> operation_ids_;
};

}  // namespace dtplan
