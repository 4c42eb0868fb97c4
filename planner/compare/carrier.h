#pragma once

#include <optional>

#include "planner/plan/plan.h"

namespace dtplan {

/// Translates an old plan's placements to another graph's sizes and another mesh. Axes pair by name, or by
/// position if the meshes share no name.
class Carrier {
 public:
  /// The arguments must outlive this.
  Carrier(const Plan& old, const Graph& graph, const Mesh& mesh);

  /// Nothing if an axis is new, or if it splits part of a dim whose size has changed.
  std::optional<Placement> carried(TensorId old_tensor, const Placement& placement, TensorId tensor) const;
  /// Whether each axis that was in use does the same to the same dim.
  bool resembles(const Placement& old_placement, const Placement& placement) const;

 private:
  const Plan& old_;
  const Graph& graph_;
  const Mesh& mesh_;
  std::vector<int> old_axes_;  ///< By new axis; kNone for one that is new, or was of size 1.
};

}  // namespace dtplan
