#include "planner/cost/move_graph.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <queue>

#include "planner/base/cancellation.h"

namespace dtplan {

class MoveGraph::Builder {
 public:
  Builder(MoveGraph& graph, const CostModel& costs, const AxisGroups& groups)
      : graph_(graph), stops_(graph.stops_), costs_(costs), groups_(groups) {
    for (int stop = 0; stop < graph.size(); ++stop) {
      for (const AxisPlacement& entry : stops_[stop]) {
        if (entry.is_partial() && std::ranges::count(partials_, entry) == 0) partials_.push_back(entry);
      }
    }
  }

  void run() {
    for (int stop = 0; stop < stops_.size(); ++stop) add_moves_at(stop);
    for_each_group(exchanges_, [&](std::span<const Member> members) { add_hubs(members); });
    for_each_group(permutations_, [&](std::span<const Member> members) { add_permutes(members); });
    graph_.leaving_ = adjacency(&Link::from, &Link::to);
    graph_.arriving_ = adjacency(&Link::to, &Link::from);
  }

 private:
  struct Link {
    int from, to, fare;
  };
  struct Member {
    uint64_t group;
    int stop;
    AxisSet axes;
  };

  template <class Visit>
  static void for_each_group(std::vector<Member>& members, Visit&& visit) {
    std::ranges::sort(members, {}, [](const Member& member) { return std::pair(member.group, member.stop); });
    for (auto first = members.begin(), last = first; first != members.end(); first = last) {
      throw_if_cancelled();
      while (last != members.end() && last->group == first->group) ++last;
      if (last - first > 1) visit(std::span<const Member>(first, last));
    }
  }

  /// `share` of `move`, which makes a buffer if it ends at a stop.
  void link(int from, int to, const Move& move, int64_t before, int64_t after, double share) {
    const bool arrives = to < stops_.size();
    const uint64_t key =
        mix(mix(before, after), (move.axes << 4 | static_cast<AxisSet>(move.kind)) << 1 | arrives);
    links_.push_back({from, to, memoized(fare_ids_, key, [&] {
                        graph_.fares_.push_back(
                            {share * static_cast<double>(costs_.move_time(move, before, after)),
                             arrives ? static_cast<double>(after) : 0, move.is_collective() ? share : 0,
                             move});
                        return count(graph_.fares_) - 1;
                      })});
  }

  void link_if_move(int from, int to) {
    if (from < 0 || to < 0) return;
    if (const std::optional<Move> move = find_move(stops_[from], stops_[to]))
      link(from, to, *move, graph_.bytes(from), graph_.bytes(to), 1);
  }

  /// The moves that put some of the stop's axes on, and those that take them off.
  void add_moves_at(int stop) {
    throw_if_cancelled();
    const Placement& placement = stops_[stop];
    const AxisSet shards = axes_of_kind(placement, AxisPlacement::shard);
    const AxisSet partials = axes_of_kind(placement, AxisPlacement::partial);
    const AxisSet busy = shards | partials | axes_of_kind(placement, AxisPlacement::single);
    const auto key_along = [&](AxisSet axes, const AxisPlacement* instead = nullptr) {
      uint64_t key = 0;
      for (int axis = 0; axis < count(placement); ++axis) {
        if (has_axis(axes, axis))
          key += PlacementIndex::key(axis, instead != nullptr ? *instead : placement[axis]);
      }
      return key;
    };
    for (AxisSet axes = busy; axes != 0; axes = (axes - 1) & busy) {
      const auto is_split = [&](AxisSet group) { return (axes & group) != 0 && (busy & ~axes & group) != 0; };
      if (std::ranges::any_of(groups_, is_split)) continue;
      const uint64_t rest = key_along(busy & ~axes);
      const int gathered = stops_.find(rest);
      link_if_move(gathered, stop);
      link_if_move(stop, gathered);
      const bool all_shard = (axes & ~shards) == 0;
      if (all_shard) exchanges_.push_back({mix(rest, axes), stop, axes});
      if (!all_shard && ((axes & partials) == 0 || partials_.size() < 2)) continue;
      // A reduce-scatter, or a sum that is scaled into an average on the way.
      for (const AxisPlacement& partial : partials_)
        link_if_move(stops_.find(rest + key_along(all_shard ? axes : axes & partials, &partial)), stop);
    }
    uint64_t in_any_order = mix(key_along(busy & ~shards), shards);
    for (const AxisPlacement& entry : placement) in_any_order += entry.is_shard() ? entry.hash() : 0;
    permutations_.push_back({in_any_order, stop, shards});
  }

  void add_hubs(std::span<const Member> members) {
    const Move move{MoveKind::all_to_all, members[0].axes};
    sizes_.clear();
    for (const Member& member : members) {
      const int64_t bytes = graph_.bytes(member.stop);
      if (std::ranges::count(sizes_, bytes) == 0)
        sizes_.insert(std::ranges::upper_bound(sizes_, bytes), bytes);
    }
    const int first = graph_.node_count();
    graph_.hubs_.insert(graph_.hubs_.end(), sizes_.size(), {move.axes, families_++});
    for (int level = 1; level < count(sizes_); ++level) {
      const int64_t smaller = sizes_[level - 1];
      const int64_t larger = sizes_[level];
      const int fare = memoized(fare_ids_, mix(mix(mix(1, move.axes), smaller), larger), [&] {
        const Nanoseconds rise =
            costs_.move_time(move, larger, larger) - costs_.move_time(move, smaller, smaller);
        graph_.fares_.push_back({static_cast<double>(rise) / 2, 0, 0});
        return count(graph_.fares_) - 1;
      });
      links_.insert(links_.end(),
                    {{first + level - 1, first + level, fare}, {first + level, first + level - 1, fare}});
    }
    for (const Member& member : members) {
      gathered_ = stops_[member.stop];
      for (int axis = 0; axis < count(gathered_); ++axis) {
        if (has_axis(move.axes, axis)) gathered_[axis] = {};
      }
      if (!find_move(stops_[member.stop], gathered_)) continue;  // Another axis is nested in these.
      const int64_t bytes = graph_.bytes(member.stop);
      const int hub = first + static_cast<int>(std::ranges::find(sizes_, bytes) - sizes_.begin());
      link(member.stop, hub, move, bytes, bytes, 0.5);
      link(hub, member.stop, move, bytes, bytes, 0.5);
    }
  }

  void add_permutes(std::span<const Member> members) {
    for (const Member& from : members) {
      for (const Member& to : members) {
        const std::optional<Move> move = find_move(stops_[from.stop], stops_[to.stop]);
        if (move && move->kind == MoveKind::permute) link_if_move(from.stop, to.stop);
      }
    }
  }

  Adjacency adjacency(int Link::*near, int Link::*far) const {
    Adjacency lists{std::vector<int>(graph_.node_count() + 1), std::vector<Arc>(links_.size())};
    for (const Link& link : links_) ++lists.starts[link.*near];
    std::partial_sum(lists.starts.begin(), lists.starts.end(), lists.starts.begin());
    for (const Link& link : links_) lists.arcs[--lists.starts[link.*near]] = {link.*far, link.fare};
    return lists;
  }

  MoveGraph& graph_;
  const PlacementIndex& stops_;
  const CostModel& costs_;
  const AxisGroups& groups_;
  std::vector<AxisPlacement> partials_;
  std::vector<Link> links_;
  std::vector<Member> exchanges_, permutations_;
  HashMap<uint64_t, int> fare_ids_;
  int families_ = 0;
  std::vector<int64_t> sizes_;
  Placement gathered_;
};

MoveGraph::MoveGraph(const TensorType& type, std::vector<Placement> placements, const CostModel& costs,
                     const AxisGroups& groups)
    : size_(count(placements)), stops_(std::move(placements), costs.mesh(), groups) {
  for (int stop = 0; stop < stop_count(); ++stop)
    bytes_.push_back(local_bytes(type, stops_[stop], costs.mesh()));
  Builder(*this, costs.moving(type), groups).run();
}

int MoveGraph::find(const Placement& placement) const {
  const int stop = stops_.find(PlacementIndex::key(placement));
  return stop >= 0 && stop < size_ && stops_[stop] == placement ? stop : -1;
}

/// Bellman-Ford. Routes are a few moves long and most nodes are sources, so a heap would only cost time.
void MoveGraph::spread(std::vector<double>& values, Direction direction, const Tolls& tolls) const {
  constexpr double kUnreached = std::numeric_limits<double>::infinity();
  thread_local std::vector<double> scratch;
  const int nodes = node_count();
  scratch.assign(nodes + fares_.size(), kUnreached);
  values.resize(nodes, kUnreached);
  double* const least = values.data();
  double* const passed_on = scratch.data();
  double* const costs = passed_on + nodes;
  std::ranges::transform(fares_, costs, [&](const Fare& fare) {
    return fare.time + tolls.per_byte * fare.bytes + tolls.per_collective * fare.collectives;
  });
  const Adjacency& lists = direction == Direction::forward ? leaving_ : arriving_;
  for (bool changed = true; changed;) {
    changed = false;
    for (int node = 0; node < nodes; ++node) {
      const double value = least[node];
      if (value >= passed_on[node]) continue;
      changed = true;
      passed_on[node] = value;
      for (const Arc& arc : lists.of(node))
        least[arc.node] = std::min(least[arc.node], value + costs[arc.fare]);
    }
  }
  values.resize(size_);
}

/// Dijkstra. A family of hubs is crossed only by true all-to-alls. It forgets each member once no later
/// crossing could be sooner, so a member is seldom looked at twice.
RouteTree::RouteTree(const MoveGraph& graph, const std::vector<Start>& starts)
    : graph_(graph), previous_(graph.stop_count(), -1), fares_(previous_) {
  throw_if_cancelled();
  std::vector<double> least(graph.stop_count(), std::numeric_limits<double>::infinity());
  // The arcs out of hubs that are still of use, and where each family's begin and end.
  const int first_hub = graph.stop_count();
  std::vector<MoveGraph::Arc> onward;
  std::vector<std::pair<int, int>> ranges;
  for (int hub = first_hub; hub < graph.node_count(); ++hub) {
    if (graph.hub(hub).family == count(ranges)) ranges.emplace_back(count(onward), 0);
    std::ranges::copy_if(graph.leaving(hub), std::back_inserter(onward),
                         [&](const MoveGraph::Arc& arc) { return arc.node < first_hub; });
    ranges.back().second = count(onward);
  }
  using Reached = std::pair<double, int>;
  std::priority_queue<Reached, std::vector<Reached>, std::greater<>> queue;
  const auto reach = [&](int stop, double time, int from, int fare) {
    least[stop] = time;
    previous_[stop] = from;
    fares_[stop] = fare;
    queue.emplace(time, stop);
  };
  for (const Start& start : starts) {
    if (start.time < least[start.stop]) reach(start.stop, start.time, -1, -1);
  }
  while (!queue.empty()) {
    const auto [time, stop] = queue.top();
    queue.pop();
    if (time > least[stop]) continue;
    for (const MoveGraph::Arc& arc : graph.leaving(stop)) {
      const double fare = graph.time(arc);
      if (arc.node < first_hub) {
        if (time + fare < least[arc.node]) reach(arc.node, time + fare, stop, arc.fare);
        continue;
      }
      const Move exchange{MoveKind::all_to_all, graph.hub(arc.node).axes};
      auto& [begin, end] = ranges[graph.hub(arc.node).family];
      for (int index = begin; index < end;) {
        const int member = onward[index].node;
        const double own_fare = graph.time(onward[index]);
        const double arrival = time + 2 * std::max(fare, own_fare);
        if (arrival < least[member] && find_move(graph.placement(stop), graph.placement(member)) == exchange)
          reach(member, arrival, stop, arc.fare);
        if (least[member] <= time + 2 * own_fare) {
          onward[index] = onward[--end];
        } else {
          ++index;
        }
      }
    }
  }
  times_ = std::move(least);
}

double RouteTree::bytes_made(int to) const {
  double bytes = 0;
  for (; previous_[to] >= 0; to = previous_[to]) bytes += static_cast<double>(graph_.bytes(to));
  return bytes;
}

int RouteTree::start(int to) const {
  while (previous_[to] >= 0) to = previous_[to];
  return to;
}

std::vector<int> RouteTree::route(int to) const {
  std::vector<int> stops;
  for (; to >= 0; to = previous_[to]) stops.push_back(to);
  std::ranges::reverse(stops);
  return stops;
}

}  // namespace dtplan
