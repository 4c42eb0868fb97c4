#pragma once

#include <vector>

#include "planner/sharding/placement.h"

namespace dtplan {

/// Sets of mesh axes that each act as one larger axis. An axis that is in none is on its own.
using AxisGroups = std::vector<AxisSet>;

/// Distinct placements, numbered as they are added. A placement's key is a sum over its axes, so one that
/// differs along a few axes is found without being built.
class PlacementIndex {
 public:
  static uint64_t key(int axis, const AxisPlacement& entry) {
    return entry.is_replicate() ? 0 : mix(mix(entry.hash(), Hash{}(entry.reduction.order)), axis);
  }
  static uint64_t key(const Placement& placement);

  /// The placements given have the first indices. After them come the waypoints: placements that no op asks
  /// for, but that the cheapest routes pass through.
  PlacementIndex(std::vector<Placement> placements, const Mesh& mesh, const AxisGroups& groups);

  int size() const { return count(placements_); }
  const Placement& operator[](int index) const { return placements_[index]; }
  /// -1 if there is none.
  int find(uint64_t key) const;

 private:
  void add_waypoints(const Mesh& mesh, const AxisGroups& groups);

  std::vector<Placement> placements_;
  HashMap<uint64_t, int> indices_;
};

}  // namespace dtplan
