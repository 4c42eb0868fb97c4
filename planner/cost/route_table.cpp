#include "planner/cost/route_table.h"

#include <algorithm>
#include <limits>

namespace dtplan {

RouteTable::RouteTable(const TensorType& type, std::vector<Placement> placements, const CostModel& costs)
    : size_(count(placements)), placements_(std::move(placements)) {
  for (int index = 0; index < size_; ++index) index_.emplace(placements_[index], index);
  add_waypoints(costs.mesh());
  const int states = count(placements_);
  for (const Placement& placement : placements_) bytes_.push_back(local_bytes(type, placement, costs.mesh()));

  struct Arrival {
    int from;
    double time;
  };
  std::vector<std::vector<Arrival>> arrivals(states);
  for (int to = 0; to < states; ++to) {
    for (int from = 0; from < states; ++from) {
      if (const std::optional<Move> move = find_move(placements_[from], placements_[to])) {
        arrivals[to].push_back({from, static_cast<double>(costs.move_time(*move, bytes_[from], bytes_[to]))});
      }
    }
  }

  // Dijkstra backwards from each target, so that every source learns its first step.
  constexpr double kUnreached = std::numeric_limits<double>::infinity();
  const size_t cells = static_cast<size_t>(size_) * states;
  time_.assign(cells, kUnreached);
  bytes_made_.assign(cells, 0);
  next_.assign(cells, -1);
  using Reached = std::pair<double, int>;
  std::vector<Reached> heap;
  for (int to = 0; to < size_; ++to) {
    time_[cell(to, to)] = 0;
    heap = {{0, to}};
    while (!heap.empty()) {
      std::ranges::pop_heap(heap, std::greater());
      const auto [remaining, via] = heap.back();
      heap.pop_back();
      if (remaining > time(via, to)) continue;
      for (const Arrival& arrival : arrivals[via]) {
        const size_t at = cell(arrival.from, to);
        if (arrival.time + remaining >= time_[at]) continue;
        time_[at] = arrival.time + remaining;
        bytes_made_[at] = static_cast<double>(bytes_[via]) + bytes_made(via, to);
        next_[at] = via;
        heap.emplace_back(time_[at], arrival.from);
        std::ranges::push_heap(heap, std::greater());
      }
    }
  }
}

/// Gathering an outer axis alone leaves a strided shard, and nested axes can trade places. No op asks for
/// those layouts, but the cheapest route often passes through them.
void RouteTable::add_waypoints(const Mesh& mesh) {
  const auto add = [&](Placement waypoint) {
    if (canonical(waypoint, mesh) != waypoint) return;
    if (index_.emplace(waypoint, count(placements_)).second) placements_.push_back(std::move(waypoint));
  };
  for (int index = 0; index < count(placements_); ++index) {
    const Placement current = placements_[index];
    for (int axis = 0; axis < count(current); ++axis) {
      if (current[axis].is_replicate()) continue;
      Placement gathered = current;
      gathered[axis] = {};
      add(gathered);
      for (int inner = axis + 1; inner < count(current) && index < size_; ++inner) {
        const SubDim& outer_part = current[axis].sub_dim;
        const SubDim& inner_part = current[inner].sub_dim;
        if (!current[axis].is_shard() || !current[inner].is_shard() || outer_part.dim != inner_part.dim ||
            outer_part.unit != inner_part.period || inner_part.size() != mesh.size(inner)) {
          continue;
        }
        Placement swapped = current;
        const int64_t boundary = outer_part.period / inner_part.size();
        swapped[inner].sub_dim = {outer_part.dim, outer_part.period, boundary};
        swapped[axis].sub_dim = {outer_part.dim, boundary, inner_part.unit};
        add(swapped);
      }
    }
  }
}

int RouteTable::find(const Placement& placement) const {
  const auto found = index_.find(placement);
  return found == index_.end() || found->second >= size_ ? -1 : found->second;
}

bool RouteTable::communicates(int from, int to) const {
  for (; from != to; from = next_[cell(from, to)]) {
    if (find_move(placements_[from], placements_[next_[cell(from, to)]])->is_collective()) return true;
  }
  return false;
}

std::vector<int> RouteTable::route(int from, int to) const {
  std::vector<int> steps;
  for (int at = from; at != to; at = steps.back()) steps.push_back(next_[cell(at, to)]);
  return steps;
}

}  // namespace dtplan
