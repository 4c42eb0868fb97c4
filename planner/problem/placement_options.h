#pragma once

#include <vector>

#include "planner/problem/cut_propagation.h"

namespace dtplan {

/// What each tensor may be along each mesh axis, and how each op may be split along one.
class PlacementOptions {
 public:
  /// The arguments must outlive this.
  PlacementOptions(const Graph& graph, const Pins& pins, const Mesh& mesh, const Schedule& schedule,
                   SplitCatalog& catalog);

  /// Options multiply over axes. Where that would give a tensor tens of thousands of placements, a tensor
  /// that carries the batch is split only on dims of the graph's inputs along all but the last two axes, and
  /// no tensor is split within a head. The bound then holds for the plans that are left.
  bool is_narrowed() const { return is_narrowed_; }

  bool offers(TensorId tensor, int axis, const AxisPlacement& option) const;
  /// Every combination of the options that is a layout, and the pins. The replicated one is first.
  std::vector<Placement> placements(TensorId tensor) const;
  /// Equal for tensors of one shape that have the same placements.
  void append_key(TensorId tensor, std::vector<double>& key) const;
  /// Ids in the node's OperationSplits, ascending.
  const std::vector<int>& splits(int node) const { return splits_[node]; }

 private:
  struct Options {
    std::vector<AxisPlacement> along_axis = {AxisPlacement{}};
    std::vector<Placement> pinned;
    std::vector<AxisPlacement> from_inputs;  ///< If narrowed: the cuts that are dims of the graph's inputs.
    bool carries_batch = false;
  };
  void add_pins(const Pins& pins, CutPropagation& propagation);
  void add_partial_splits(int node);
  void add_submesh_splits(int node);
  void narrow_if_too_large(const Schedule& schedule);

  const Graph& graph_;
  const Mesh& mesh_;
  SplitCatalog& catalog_;
  std::vector<Options> options_;
  std::vector<std::vector<int>> splits_;
  std::vector<std::pair<int, int>> submeshes_;  ///< The axes and coordinates that pins name.
  bool is_narrowed_ = false;
};

}  // namespace dtplan
