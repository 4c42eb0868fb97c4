#include "planner/schedule/replay.h"

#include <algorithm>

namespace dtplan {

Replay replay(const Timetable& table, const std::vector<SegmentCost>& earlier,
              const std::vector<SegmentCost>& last, const std::vector<SegmentCost>& first) {
  struct Rank {
    Nanoseconds free = 0, link_free = 0, collectives_done = 0;
  };
  std::vector<Rank> ranks(table.ranks);
  std::vector<Nanoseconds> arrivals(last.size() * table.microbatches);
  const auto arrival = [&](int segment, int microbatch) -> Nanoseconds& {
    return arrivals[static_cast<size_t>(segment) * table.microbatches + microbatch];
  };
  Replay result{{}, std::vector<Nanoseconds>(table.ranks)};
  result.spans.reserve(table.order.size());
  for (const Task& task : table.order) {
    const std::vector<SegmentCost>& before = task.microbatch == 0 && !first.empty() ? first : earlier;
    const SegmentCost& cost = (task.microbatch + 1 == table.microbatches ? last : before)[task.segment()];
    const int own = table.rank_of[task.stage];
    Rank& rank = ranks[own];
    const Nanoseconds able =
        task.pass == Pass::update ? std::max(rank.free, rank.collectives_done) : rank.free;
    const Nanoseconds start = std::max(able, arrival(task.segment(), task.microbatch));
    const Nanoseconds length = cost.time + (task.pass == Pass::update ? cost.trailing : 0);
    result.busy[own] += able - rank.free + length;
    rank.free = checked_add(start, length);
    if (task.pass != Pass::update && cost.trailing > 0)
      rank.collectives_done = std::max(rank.collectives_done, rank.free) + cost.trailing;
    for (const SegmentCost::Send& send : cost.sends) {
      Nanoseconds done = start + send.ready;
      if (send.time > 0) done = rank.link_free = std::max(done, rank.link_free) + send.time;
      arrival(send.to, task.microbatch) = std::max(arrival(send.to, task.microbatch), done);
    }
    result.spans.push_back({start, rank.free});
    result.step_time = std::max(result.step_time, rank.free);
  }
  return result;
}

void chain_stages(const std::vector<Nanoseconds>& times, std::vector<SegmentCost>& costs) {
  for (int stage = 0; stage + 1 < count(costs) / kPasses; ++stage) {
    SegmentCost& forward = costs[segment_of(stage, Pass::forward)];
    SegmentCost& backward = costs[segment_of(stage + 1, Pass::backward)];
    forward.sends.push_back({segment_of(stage + 1, Pass::forward), forward.time, times[stage]});
    backward.sends.push_back({segment_of(stage, Pass::backward), backward.time, times[stage]});
  }
}

}  // namespace dtplan
