#pragma once

#include <span>
#include <vector>

#include "planner/base/lazy_list.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/placement_index.h"

namespace dtplan {

/// The single moves between one tensor's placements, in a few arcs a placement.
///
/// An all-to-all joins every two placements that differ only in how its axes shard. Those pairs get no arcs.
/// The placements share a family of hubs instead, one for each size of shard. The arcs into and out of a hub
/// each carry half of an all-to-all of its size, and those between hubs half of the difference, so a crossing
/// costs what the larger end would.
class MoveGraph {
 public:
  struct Fare {
    double time;
    double bytes;  ///< Of the buffer that it makes.
    double collectives;
    Move move{};
  };
  struct Arc {
    int node, fare;
  };
  struct Hub {
    AxisSet axes;
    int family;  ///< The hubs of one family are consecutive.
  };
  /// What a route is charged on top of its time.
  struct Tolls {
    double per_byte = 0;
    double per_collective = 0;
  };
  enum class Direction { forward, backward };

  /// `placements` are canonical and distinct, and include the replicated one. No move splits a group.
  MoveGraph(const TensorType& type, std::vector<Placement> placements, const CostModel& costs,
            const AxisGroups& groups = {});

  /// The nodes are the placements given, then the waypoints, then the hubs.
  int size() const { return size_; }
  int stop_count() const { return stops_.size(); }
  int node_count() const { return stop_count() + count(hubs_); }
  int arc_count() const { return count(leaving_.arcs); }

  const Placement& placement(int stop) const { return stops_[stop]; }
  /// -1 if it is not one of the placements given.
  int find(const Placement& placement) const;
  int64_t bytes(int stop) const { return bytes_[stop]; }
  const Hub& hub(int node) const { return hubs_[node - stop_count()]; }
  std::span<const Arc> leaving(int node) const { return leaving_.of(node); }
  double time(const Arc& arc) const { return fares_[arc.fare].time; }
  const Move& move(int fare) const { return fares_[fare].move; }

  /// `values` has one for each placement given. Lowers each to the least, over all placements, of that one's
  /// value and the cost of coming from it (forward) or going to it (backward). No real route costs less.
  void spread(std::vector<double>& values, Direction direction, const Tolls& tolls) const;

 private:
  struct Adjacency {
    std::vector<int> starts;
    std::vector<Arc> arcs;

    std::span<const Arc> of(int node) const {
      return {arcs.data() + starts[node], arcs.data() + starts[node + 1]};
    }
  };
  class Builder;

  int size_;
  PlacementIndex stops_;
  std::vector<int64_t> bytes_;
  std::vector<Hub> hubs_;
  std::vector<Fare> fares_;
  Adjacency leaving_, arriving_;
};

/// The cheapest reshards from some starts to every placement: a shortest-path tree, by Dijkstra's algorithm.
class RouteTree {
 public:
  struct Start {
    int stop;
    double time;
  };
  /// `graph` must outlive this.
  RouteTree(const MoveGraph& graph, const std::vector<Start>& starts);

  double time(int to) const { return times_[to]; }
  /// The sizes of all the buffers that the route makes, the last included.
  double bytes_made(int to) const;
  struct Leg {
    Move move;
    int64_t bytes_before, bytes_after;
    double time;
  };
  /// From the last move to the first.
  template <class Visit>
  void for_each_leg(int to, Visit&& visit) const {
    for (int from = previous_[to]; from >= 0; to = from, from = previous_[to])
      visit(Leg{graph_.move(fares_[to]), graph_.bytes(from), graph_.bytes(to), times_[to] - times_[from]});
  }
  int start(int to) const;
  /// From its start to `to`, both included.
  std::vector<int> route(int to) const;

 private:
  const MoveGraph& graph_;
  std::vector<double> times_;
  std::vector<int> previous_, fares_;  ///< By stop: where its route comes from, and by which move.
};

/// A tensor's moves, with the routes from each placement found when they are first asked for.
class RouteTable : public MoveGraph {
 public:
  using MoveGraph::MoveGraph;

  const RouteTree& from(int start) const {
    return trees_.get(start, [&] { return RouteTree(*this, {{start, 0}}); });
  }

 private:
  LazyList<RouteTree> trees_{size()};
};

}  // namespace dtplan
