#pragma once

#include <vector>

#include "planner/cost/cost_model.h"

namespace dtplan {

/// The cheapest way between every two of the placements that a tensor may have.
class RouteTable {
 public:
  /// `placements` are canonical and distinct, and include the replicated one.
  RouteTable(const TensorType& type, std::vector<Placement> placements, const CostModel& costs);

  /// The placements given have the first indices. Those after them are only passed through.
  int size() const { return size_; }
  const Placement& placement(int index) const { return placements_[index]; }
  /// -1 if it is not one of the placements given.
  int find(const Placement& placement) const;
  int64_t bytes(int index) const { return bytes_[index]; }

  double time(int from, int to) const { return time_[cell(from, to)]; }
  /// The sizes of all the buffers that the route makes, the last included.
  double bytes_made(int from, int to) const { return bytes_made_[cell(from, to)]; }
  bool communicates(int from, int to) const;
  /// The placements after `from`, ending in `to`.
  std::vector<int> route(int from, int to) const;

 private:
  size_t cell(int from, int to) const { return static_cast<size_t>(to) * placements_.size() + from; }
  void add_waypoints(const Mesh& mesh);

  int size_;
  std::vector<Placement> placements_;
  HashMap<Placement, int> index_;
  std::vector<int64_t> bytes_;
  std::vector<double> time_;
  std::vector<double> bytes_made_;
  std::vector<int> next_;
};

}  // namespace dtplan
