#pragma once

#include <vector>

#include "planner/cost/placement_index.h"
#include "planner/problem/cut_propagation.h"

namespace dtplan {

/// What each tensor may be along each mesh axis, and how each op may be split along one.
class PlacementOptions {
 public:
  /// The arguments must outlive this.
  PlacementOptions(const Graph& graph, const Pins& pins, const Mesh& mesh, const OpOrder& op_order,
                   SplitCatalog& catalog, AxisGroups groups = {}, bool offers_stripes = false);

  /// Options multiply over axes. Where that would give a tensor tens of thousands of placements, a tensor
  /// that carries the batch is split only on dims of the graph's inputs along all but the last two axes, and
  /// no tensor is split within a head. The bound then holds for the plans that are left.
  bool is_narrowed() const { return is_narrowed_; }

  const AxisGroups& groups() const { return groups_; }
  /// Those along which the tensor moves. A pin may tell the axes of a group apart.
  AxisGroups groups_of(TensorId tensor) const {
    return options_[tensor].pinned.empty() ? groups_ : AxisGroups{};
  }
  /// Along every one of `axes`.
  bool offers(TensorId tensor, AxisSet axes, const AxisPlacement& option) const;
  /// Sets `by_axis` from a choice for each group.
  template <class Option>
  void spread_over_axes(const std::vector<Option>& by_group, std::vector<Option>& by_axis) const {
    by_axis.resize(group_of_axis_.size());
    for (size_t axis = 0; axis < by_axis.size(); ++axis) by_axis[axis] = by_group[group_of_axis_[axis]];
  }
  /// Every combination of the options that is a valid placement, and the pins. The replicated one is first.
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
  bool offers_along(TensorId tensor, int axis, const AxisPlacement& option) const;
  void add_pins(const Pins& pins, CutPropagation& propagation);
  void add_partial_splits(int node);
  void add_submesh_splits(int node);
  void narrow_if_too_large(const OpOrder& op_order, bool offers_stripes);

  const Graph& graph_;
  const Mesh& mesh_;
  SplitCatalog& catalog_;
  AxisGroups groups_;
  std::vector<int> group_of_axis_;
  std::vector<Options> options_;
  std::vector<std::vector<int>> splits_;
  std::vector<std::pair<int, int>> submeshes_;  ///< The axes and coordinates that pins name.
  bool is_narrowed_ = false;
};

}  // namespace dtplan
