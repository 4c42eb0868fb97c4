#include "planner/plan/overlap/overlap.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>
#include <vector>

#include "planner/plan/device_memory.h"
#include "planner/plan/memory_profile.h"
#include "planner/plan/overlap/async_reshards.h"
#include "planner/plan/overlap/rings.h"
#include "planner/plan/segments.h"

namespace dtplan {
namespace {

/// The memory headroom at each command, in bytes: the limit less what is in use. A reshard that starts
/// earlier or is awaited later holds its buffers over more commands, and takes from their headroom.
class Headroom {
 public:
  Headroom(const Program& program, std::vector<int64_t> free, const std::vector<AsyncReshard>& reshards,
           int in_flight);

  /// The furthest command from `from` towards `wanted` up to which `bytes` more fit.
  int reach(int from, int wanted, int64_t bytes, AsyncReshard::Kind kind) const;
  /// Holds `bytes` more at the commands beyond `from`, as far as `to`.
  void take(int from, int to, int64_t bytes, AsyncReshard::Kind kind);

 private:
  std::vector<int64_t> free_;
  std::array<std::vector<int64_t>, 2> allowed_;  ///< What may still be in flight: of weights, and of results.
};

int pool_of(AsyncReshard::Kind kind) { return kind == AsyncReshard::of_weight ? 0 : 1; }

/// Whether holding a buffer in this direction counts against the cap on bytes in flight. Reducing a sum early
/// does not, since its result waits for the optimizer anyway.
bool is_capped(AsyncReshard::Kind kind, int step) { return kind != AsyncReshard::of_sum || step > 0; }

Headroom::Headroom(const Program& program, std::vector<int64_t> free,
                   const std::vector<AsyncReshard>& reshards, int in_flight)
    : free_(std::move(free)) {
  free_.push_back(free_.back());
  constexpr int64_t kShareOfPeak = 100;  // So little more memory is not missed.
  std::array<int64_t, 2> most{};
  for (const AsyncReshard& reshard : reshards) {
    int64_t& own = most[pool_of(reshard.kind)];
    own = std::max(
        {own, reshard.source_bytes + reshard.made_bytes, program.summary.peak_memory_bytes / kShareOfPeak});
  }
  for (const int pool : {0, 1})
    allowed_[pool].assign(free_.size(), std::min(most[pool], INT64_MAX / in_flight) * in_flight);
}

int Headroom::reach(int from, int wanted, int64_t bytes, AsyncReshard::Kind kind) const {
  const int step = wanted < from ? -1 : 1;
  const auto has_room = [&](int at) {
    return free_[at] >= bytes && (!is_capped(kind, step) || allowed_[pool_of(kind)][at] >= bytes);
  };
  while (from != wanted && has_room(from + step)) from += step;
  return from;
}

void Headroom::take(int from, int to, int64_t bytes, AsyncReshard::Kind kind) {
  const int step = to < from ? -1 : 1;
  while (from != to) {
    from += step;
    free_[from] -= bytes;
    if (is_capped(kind, step)) allowed_[pool_of(kind)][from] -= bytes;
  }
}

/// Durations are stretched by this much, since a reshard that ends early costs only memory.
constexpr double kMargin = 1.2;

/// Gives each command a place: the op of the old order before which it now runs.
class Placer {
 public:
  Placer(const CostModel& costs, const Program& program, std::vector<int64_t> free,
         std::vector<AsyncReshard> reshards, int in_flight)
      : costs_(costs),
        program_(program),
        reshards_(std::move(reshards)),
        headroom_(program, std::move(free), reshards_, in_flight) {
    std::vector<bool> is_in_reshard(program.commands.size());
    for (const AsyncReshard& reshard : reshards_) {
      for (const int index : reshard.ahead) is_in_reshard[index] = true;
      for (const int index : reshard.behind) is_in_reshard[index] = true;
    }
    clock_.push_back(0);
    for (int index = 0; index < count(program.commands); ++index) {
      keys_.emplace_back(index, kInPlace, index);
      if (program.commands[index].computes() && !is_in_reshard[index]) gaps_.push_back(index);
      clock_.push_back(clock_.back() + (is_in_reshard[index] ? 0 : program.commands[index].time()));
    }
    gaps_.push_back(count(program.commands));
  }

  /// The old indices, in the new order.
  std::vector<int> run() {
    std::vector<BucketGroup> gathers = weight_groups();
    std::vector<BucketGroup> results = result_groups(AsyncReshard::of_result);
    place_gathers(gathers, results);
    put_off_waits(gathers, results);
    put_off_waits({}, result_groups(AsyncReshard::of_sum));
    return order();
  }

 private:
  /// The order of the commands that share a place.
  enum Turn : uint8_t { kWait, kGather, kSend, kWaitAtOnce, kInPlace };

  /// Reshards that go together, with a bucket for each of their collectives.
  struct BucketGroup {
    std::vector<const AsyncReshard*> members;
    int place = 0;
    int earliest = 0;
    std::vector<Bucket> buckets{};
    int64_t bytes = 0;
    Nanoseconds time = 0;

    int lane() const { return static_cast<int>(members[0]->lane); }
    Nanoseconds stretched() const { return static_cast<Nanoseconds>(kMargin * static_cast<double>(time)); }
  };

  int gap_from(int index) const { return *std::ranges::lower_bound(gaps_, index); }
  int gap_up_to(int index) const {
    return index < gaps_[0] ? kNone : std::ranges::upper_bound(gaps_, index)[-1];
  }

  bool is_small(const BucketGroup& group) const {
    return std::ranges::all_of(group.buckets, [&](const Bucket& bucket) {
      return bucket.is_small(costs_, program_.bucket_latencies);
    });
  }
  bool takes(const BucketGroup& group, const AsyncReshard& reshard) const {
    return std::ranges::equal(group.buckets, reshard.collectives,
                              [&](const Bucket& bucket, const Bucket& own) {
                                return bucket.takes(own, costs_, program_.bucket_latencies);
                              });
  }

  static BucketGroup* latest_like(std::vector<BucketGroup>& groups, const AsyncReshard& reshard) {
    const auto found = std::find_if(groups.rbegin(), groups.rend(), [&](const BucketGroup& group) {
      return std::ranges::equal(group.buckets, reshard.collectives, {}, &Bucket::move, &Bucket::move) &&
             group.members[0]->is_once == reshard.is_once;
    });
    return found == groups.rend() ? nullptr : &*found;
  }

  void join(BucketGroup& group, const AsyncReshard& reshard, int64_t bytes) const {
    group.buckets.resize(reshard.collectives.size());
    group.time = 0;
    for (size_t step = 0; step < group.buckets.size(); ++step) {
      group.buckets[step] = reshard.collectives[step].with(group.buckets[step]);
      group.time += group.buckets[step].time(costs_);
    }
    group.members.push_back(&reshard);
    group.bytes += bytes;
    group.earliest = std::max(group.earliest, reshard.after + 1);
  }

  bool try_holding(int from, int to, int64_t bytes, AsyncReshard::Kind kind) {
    if (headroom_.reach(from, to, bytes, kind) != to) return false;
    headroom_.take(from, to, bytes, kind);
    return true;
  }

  /// Groups the gathers of weights. A group is needed where its first member is.
  std::vector<BucketGroup> weight_groups() {
    std::vector<BucketGroup> groups;
    for (const AsyncReshard& reshard : reshards_) {
      if (reshard.kind != AsyncReshard::of_weight) continue;
      BucketGroup* group = latest_like(groups, reshard);
      if (group == nullptr || reshard.after >= group->place || !takes(*group, reshard) ||
          !try_holding(reshard.ahead.back(), group->place, reshard.made_bytes, reshard.kind))
        group = &groups.emplace_back(BucketGroup{{}, reshard.ahead[0]});
      join(*group, reshard, reshard.made_bytes);
    }
    return groups;
  }

  /// Groups and issues the reshards of one kind of result. A group is sent when its last member is made.
  std::vector<BucketGroup> result_groups(AsyncReshard::Kind kind) {
    std::vector<std::pair<int, const AsyncReshard*>> ready;
    for (const AsyncReshard& reshard : reshards_) {
      if (reshard.kind != kind) continue;
      const int old = reshard.ahead[0];
      int place = gap_from(kind == AsyncReshard::of_sum
                               ? std::max(std::get<0>(keys_[reshard.after]), reshard.after + 1)
                               : old);
      if (place < old) {
        place = gap_from(headroom_.reach(old, place, reshard.made_bytes, kind));
        if (place >= old) continue;
        headroom_.take(old, place, reshard.made_bytes, kind);
      } else if (reshard.behind.empty() ||
                 (!try_holding(old, place, reshard.source_bytes + reshard.made_bytes, kind) &&
                  kind != AsyncReshard::of_sum)) {
        continue;
      }
      ready.emplace_back(place, &reshard);
    }
    std::ranges::stable_sort(ready, {}, &std::pair<int, const AsyncReshard*>::first);
    std::vector<BucketGroup> groups;
    for (const auto& [place, reshard] : ready) {
      BucketGroup* group = latest_like(groups, *reshard);
      if (group == nullptr || !is_small(*group) || !try_holding(group->place, place, group->bytes, kind))
        group = &groups.emplace_back();
      group->place = place;
      join(*group, *reshard, reshard->behind.empty() ? 0 : reshard->source_bytes + reshard->made_bytes);
    }
    std::ranges::stable_sort(groups, {}, &BucketGroup::place);
    for (const BucketGroup& group : groups) issue(group, kSend);
    return groups;
  }

  /// Going back from the end, each gather starts as late as lets it, and all after it, arrive in time.
  std::vector<Nanoseconds> latest_starts(const std::vector<BucketGroup>& gathers,
                                         const std::vector<BucketGroup>& results) const {
    std::vector<Nanoseconds> starts(gathers.size());
    for (int lane = 1; lane < kLanes; ++lane) {
      auto result = results.rbegin();
      Nanoseconds free_until = clock_.back();
      for (int index = count(gathers) - 1; index >= 0; --index) {
        if (gathers[index].lane() != lane) continue;
        const Nanoseconds due = clock_[gathers[index].place];
        while (result != results.rend() && clock_[result->place] >= std::min(due, free_until)) ++result;
        Nanoseconds start = std::min(due, free_until) - gathers[index].stretched();
        // It goes ahead of the reductions that would hold it up.
        for (auto other = result; other != results.rend(); ++other) {
          if (other->lane() != lane) continue;
          if (clock_[other->place] + other->stretched() <= start) break;
          start = std::min(start, clock_[other->place]);
        }
        starts[index] = free_until = start;
      }
    }
    return starts;
  }

  void place_gathers(std::vector<BucketGroup>& gathers, const std::vector<BucketGroup>& results) {
    const std::vector<Nanoseconds> starts = latest_starts(gathers, results);
    std::array<int, kLanes> previous{};
    for (int index = 0; index < count(gathers); ++index) {
      BucketGroup& group = gathers[index];
      const auto in_time =
          static_cast<int>(std::ranges::upper_bound(clock_, starts[index]) - clock_.begin()) - 1;
      const int wanted = std::max({gap_up_to(in_time), group.earliest, previous[group.lane()]});
      const int place = gap_from(
          headroom_.reach(group.place, std::min(wanted, group.place), group.bytes, AsyncReshard::of_weight));
      if (place < group.place) {
        headroom_.take(group.place, place, group.bytes, AsyncReshard::of_weight);
        group.place = place;
      }
      previous[group.lane()] = group.place;
      issue(group, kGather);
    }
  }

  /// Places the wait for each group of results at the first op after it should have arrived, as far as the
  /// headroom allows.
  void put_off_waits(std::vector<BucketGroup> gathers, const std::vector<BucketGroup>& results) {
    std::ranges::stable_sort(gathers, {}, &BucketGroup::place);
    std::array<Nanoseconds, kLanes> free_at{};
    const auto send = [&](const BucketGroup& group) {
      return free_at[group.lane()] = std::max(free_at[group.lane()], clock_[group.place]) + group.time;
    };
    auto gather = gathers.begin();
    for (const BucketGroup& group : results) {
      while (gather != gathers.end() && gather->place <= group.place) send(*gather++);
      const Nanoseconds done = send(group) + group.stretched() - group.time;
      const auto in_time = static_cast<int>(std::ranges::lower_bound(clock_, done) - clock_.begin());
      const AsyncReshard::Kind kind = group.members[0]->kind;
      const int wanted = gap_from(std::clamp(in_time, group.place, gaps_.back()));
      const int place = gap_up_to(headroom_.reach(group.place, wanted, group.bytes, kind));
      headroom_.take(group.place, place, group.bytes, kind);
      for (const AsyncReshard* member : group.members) {
        for (const int index : member->behind)
          keys_[index] = {place, place == group.place ? kWaitAtOnce : kWait, issued_++};
      }
    }
  }

  /// The members' first collectives come together, then their second ones.
  void issue(const BucketGroup& group, Turn turn) {
    std::vector<std::tuple<int, bool, int>> steps;
    for (const AsyncReshard* member : group.members) {
      int collectives = 0;
      for (const int index : member->ahead) {
        const bool is_collective = !program_.commands[index].collectives.empty();
        steps.emplace_back(collectives, is_collective, index);
        collectives += is_collective ? 1 : 0;
      }
    }
    std::ranges::sort(steps);
    for (const auto& step : steps) keys_[std::get<2>(step)] = {group.place, turn, issued_++};
  }

  /// By key, but never ahead of what makes a command's operands.
  std::vector<int> order() const {
    std::vector<int> by_key(keys_.size());
    std::iota(by_key.begin(), by_key.end(), 0);
    std::ranges::sort(by_key, {}, [&](int index) { return keys_[index]; });
    // By value: the command that makes it, until that has run.
    std::vector<int> pending(program_.values.size(), kNone);
    for (const int index : by_key) {
      for (const int value : program_.commands[index].writes) pending[value] = index;
    }
    std::vector<int> order;
    std::vector<bool> is_done(keys_.size());
    std::vector<int> stack(by_key.rbegin(), by_key.rend());
    while (!stack.empty()) {
      const int index = stack.back();
      const std::vector<int>& reads = program_.commands[index].reads;
      const auto missing =
          std::ranges::find_if(reads, [&](int value) { return value != kNone && pending[value] != kNone; });
      if (missing != reads.end()) {
        stack.push_back(pending[*missing]);
        continue;
      }
      stack.pop_back();
      if (!is_done[index]) order.push_back(index);
      is_done[index] = true;
      for (const int value : program_.commands[index].writes) pending[value] = kNone;
    }
    return order;
  }

  const CostModel& costs_;
  const Program& program_;
  std::vector<AsyncReshard> reshards_;
  Headroom headroom_;
  std::vector<int> gaps_;           ///< The ops that stay where they are, and the end.
  std::vector<Nanoseconds> clock_;  ///< When each command would start if reshards took no time.
  /// By command: its place, its turn there, and its order within that turn.
  std::vector<std::tuple<int, Turn, int>> keys_;
  int issued_ = 0;
};

/// Puts the commands in the order in which one micro-batch goes through the stages.
void sort_by_segment(Program& program) {
  const std::vector<int> segments = segments_of_commands(program);
  for (size_t index = 0; index < segments.size(); ++index) program.commands[index].segment = segments[index];
  std::ranges::stable_sort(program.commands, {},
                           [](const Program::Command& command) { return flow_order(command.segment); });
}

/// The program is still to be added up.
Program with_prefetching(const Program& program, const CostModel& costs, std::optional<int64_t> memory_limit,
                         OverlapStyle style) {
  const MemoryProfile profile = memory_profile(program);
  const std::vector<int64_t> state = outside_state_bytes(program);
  Program overlapped{static_cast<const ShardedStep&>(program), program.values, {}, program.summary};
  overlapped.bucket_latencies = style.bucket_latencies;
  std::vector<Program::Command> commands;
  commands.reserve(program.commands.size());
  for (int stage = 0; stage < count(program.segments) / kPasses; ++stage) {
    overlapped.commands.clear();  // Meanwhile it is the program of one stage.
    std::vector<int64_t> free;
    for (int segment = segment_of(stage, Pass::forward); stage_of(segment) == stage; ++segment) {
      const int64_t room = memory_limit.value_or(INT64_MAX / 2) - state[program.pipeline_rank_of(segment)];
      for (const int index : program.segments[segment]) {
        overlapped.commands.push_back(program.commands[index]);
        free.push_back(room - total(profile.in_use[index]));
      }
    }
    if (free.empty()) continue;
    for (const int index :
         Placer(costs, overlapped, std::move(free), find_reshards(overlapped), style.in_flight).run())
      commands.push_back(std::move(overlapped.commands[index]));
  }
  overlapped.commands = std::move(commands);
  if (program.step->stages) sort_by_segment(overlapped);
  return overlapped;
}

std::optional<Program> reordered(const Program& program, const CostModel& costs,
                                 std::optional<int64_t> memory_limit, OverlapStyle style) {
  // A ring holds its operands until it ends, which may be too much.
  for (const bool with_rings : {true, false}) {
    Program overlapped = program.cluster.framework.has(Overlap::gradients)
                             ? with_prefetching(program, costs, memory_limit, style)
                             : program;
    const bool has_rings = with_rings && form_rings(costs, overlapped);
    add_up(costs, overlapped);
    if (overlapped.summary.step_time < program.summary.step_time &&
        overlapped.summary.tensor_bytes() <= memory_limit.value_or(INT64_MAX))
      return overlapped;
    if (!has_rings) break;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Program> overlap_communication(const Program& program, const CostModel& costs,
                                             std::optional<int64_t> memory_limit, OverlapStyle style) {
  const auto communicates = [](const Program::Command& command) { return !command.collectives.empty(); };
  if (std::ranges::none_of(program.commands, communicates)) return std::nullopt;
  std::optional<Program> best = reordered(program, costs, memory_limit, style);
  const auto try_with = [&](bool ShardedStep::*choice) {
    constexpr double kLeastGain = 0.002;  // Either costs memory, which less than this is not worth.
    const Program& before = best ? *best : program;
    Program other = before;
    other.*choice = true;
    add_up(costs, other);
    if (static_cast<double>(other.summary.step_time) <
            (1 - kLeastGain) * static_cast<double>(before.summary.step_time) &&
        other.summary.tensor_bytes() <= memory_limit.value_or(INT64_MAX))
      best = std::move(other);
  };
  const Framework& framework = program.cluster.framework;
  if (program.graph().microbatches == 1) return best;
  if (framework.follows_plan_in(Overlap::updates)) try_with(&ShardedStep::holds_weights);
  if (framework.follows_plan_in(Overlap::experts) && program.recipe().expert_imbalance &&
      !program.step->stages)
    try_with(&ShardedStep::pairs_microbatches);
  return best;
}

}  // namespace dtplan
