#include "planner/plan/prefetch.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "planner/plan/memory_profile.h"
#include "planner/plan/program_totals.h"
#include "planner/plan/transit.h"

namespace dtplan {
namespace {

/// Durations are stretched by this much, since a transit that ends early costs only memory.
constexpr double kMargin = 1.2;

/// The memory that is left at each command for transits to be held longer in.
class Slack {
 public:
  Slack(const Plan& plan, const Program& program, const std::vector<Transit>& transits) {
    for (const MemoryParts& parts : memory_profile(plan, program).in_use)
      free_.push_back(plan.memory_limit.value_or(INT64_MAX / 2) - total(parts));
    free_.push_back(free_.back());
    // Two of the largest in flight keep a lane busy. More would only raise the peak.
    constexpr int64_t kShareOfPeak = 50;
    std::array<int64_t, 2> most{};
    for (const Transit& transit : transits) {
      int64_t& own = most[transit.kind == Transit::of_weight ? 0 : 1];
      own = std::max({own, 2 * (transit.source_bytes + transit.made_bytes),
                      program.summary.peak_memory_bytes / kShareOfPeak});
    }
    for (const int use : {0, 1}) allowed_[use].assign(free_.size(), most[use]);
  }

  /// How far from `from` towards `wanted` there is room for `bytes` more.
  int reach(int from, int wanted, int64_t bytes, Transit::Kind kind) const {
    const int step = wanted < from ? -1 : 1;
    const auto has_room = [&](int at) {
      return free_[at] >= bytes && (!is_capped(kind, step) || allowed_[use(kind)][at] >= bytes);
    };
    while (from != wanted && has_room(from + step)) from += step;
    return from;
  }

  void take(int from, int to, int64_t bytes, Transit::Kind kind) {
    const int step = to < from ? -1 : 1;
    while (from != to) {
      from += step;
      free_[from] -= bytes;
      if (is_capped(kind, step)) allowed_[use(kind)][from] -= bytes;
    }
  }

 private:
  static int use(Transit::Kind kind) { return kind == Transit::of_weight ? 0 : 1; }
  /// Reduced sums all wait for the optimizer anyway.
  static bool is_capped(Transit::Kind kind, int step) { return kind != Transit::of_sum || step > 0; }

  std::vector<int64_t> free_;
  std::array<std::vector<int64_t>, 2> allowed_;
};

/// Gives each command a place: the op of the old order before which it now runs.
class Placer {
 public:
  Placer(const Plan& plan, const CostModel& costs, const Program& program, std::vector<Transit> transits)
      : costs_(costs), program_(program), transits_(std::move(transits)), slack_(plan, program, transits_) {
    std::vector<bool> is_in_transit(program.commands.size());
    for (const Transit& transit : transits_) {
      for (const int index : transit.ahead) is_in_transit[index] = true;
      for (const int index : transit.behind) is_in_transit[index] = true;
    }
    clock_.push_back(0);
    for (int index = 0; index < count(program.commands); ++index) {
      keys_.emplace_back(index, kInPlace, index);
      const auto* op = plan.instructions[index].as<Instruction::Op>();
      if (op != nullptr && !op->is_view && !is_in_transit[index]) gaps_.push_back(index);
      clock_.push_back(clock_.back() + (is_in_transit[index] ? 0 : program.commands[index].time()));
    }
    gaps_.push_back(count(program.commands));
  }

  /// The old indices, in the new order.
  std::vector<int> run() {
    std::vector<Bucket> gathers = weight_buckets();
    std::vector<Bucket> results = result_buckets(Transit::of_result);
    place_gathers(gathers, results);
    put_off_waits(gathers, results);
    put_off_waits({}, result_buckets(Transit::of_sum));
    return order();
  }

 private:
  enum Turn : uint8_t { kWait, kGather, kSend, kWaitAtOnce, kInPlace };

  struct Bucket {
    std::vector<const Transit*> members;
    int place = 0;
    int earliest = 0;
    int64_t bytes = 0;
    Nanoseconds time = 0;

    int lane() const { return static_cast<int>(members[0]->lane); }
    Nanoseconds stretched() const { return static_cast<Nanoseconds>(kMargin * static_cast<double>(time)); }
  };

  int gap_from(int index) const { return *std::ranges::lower_bound(gaps_, index); }
  int gap_up_to(int index) const {
    return index < gaps_[0] ? kNone : std::ranges::upper_bound(gaps_, index)[-1];
  }

  Nanoseconds latency(const Transit& transit) const {
    Nanoseconds time = 0;
    for (const Move& move : transit.moves) time += costs_.move_time(move, 1, 1);
    return std::min(time, transit.time);
  }
  bool is_brief(const Transit& like, Nanoseconds time) const {
    return std::ranges::all_of(
        like.moves, [&](const Move& move) { return is_small(move, time / count(like.moves), costs_); });
  }

  static Bucket* latest_like(std::vector<Bucket>& buckets, const Transit& transit) {
    const auto found = std::find_if(buckets.rbegin(), buckets.rend(), [&](const Bucket& bucket) {
      return bucket.members[0]->moves == transit.moves && bucket.members[0]->is_once == transit.is_once;
    });
    return found == buckets.rend() ? nullptr : &*found;
  }

  void join(Bucket& bucket, const Transit& transit, int64_t bytes) const {
    bucket.time += transit.time - (bucket.members.empty() ? 0 : latency(transit));
    bucket.members.push_back(&transit);
    bucket.bytes += bytes;
    bucket.earliest = std::max(bucket.earliest, transit.after + 1);
  }

  bool try_holding(int from, int to, int64_t bytes, Transit::Kind kind) {
    if (slack_.reach(from, to, bytes, kind) != to) return false;
    slack_.take(from, to, bytes, kind);
    return true;
  }

  /// A bucket of weights is due where its first member is.
  std::vector<Bucket> weight_buckets() {
    std::vector<Bucket> buckets;
    for (const Transit& transit : transits_) {
      if (transit.kind != Transit::of_weight) continue;
      Bucket* bucket = latest_like(buckets, transit);
      if (bucket == nullptr || transit.after >= bucket->place ||
          !is_brief(transit, std::min(bucket->time, transit.time)) ||
          !try_holding(transit.ahead.back(), bucket->place, transit.made_bytes, transit.kind))
        bucket = &buckets.emplace_back(Bucket{{}, transit.ahead[0]});
      join(*bucket, transit, transit.made_bytes);
    }
    return buckets;
  }

  /// A bucket of results leaves when its last member is made.
  std::vector<Bucket> result_buckets(Transit::Kind kind) {
    std::vector<std::pair<int, const Transit*>> ready;
    for (const Transit& transit : transits_) {
      if (transit.kind != kind) continue;
      const int old = transit.ahead[0];
      int place = gap_from(
          kind == Transit::of_sum ? std::max(std::get<0>(keys_[transit.after]), transit.after + 1) : old);
      if (place < old) {
        place = gap_from(slack_.reach(old, place, transit.made_bytes, kind));
        if (place >= old) continue;
        slack_.take(old, place, transit.made_bytes, kind);
      } else if (transit.behind.empty() ||
                 (!try_holding(old, place, transit.source_bytes + transit.made_bytes, kind) &&
                  kind != Transit::of_sum)) {
        continue;
      }
      ready.emplace_back(place, &transit);
    }
    std::ranges::stable_sort(ready, {}, &std::pair<int, const Transit*>::first);
    std::vector<Bucket> buckets;
    for (const auto& [place, transit] : ready) {
      Bucket* bucket = latest_like(buckets, *transit);
      if (bucket == nullptr || !is_brief(*transit, bucket->time) ||
          !try_holding(bucket->place, place, bucket->bytes, kind))
        bucket = &buckets.emplace_back();
      bucket->place = place;
      join(*bucket, *transit, transit->behind.empty() ? 0 : transit->source_bytes + transit->made_bytes);
    }
    std::ranges::stable_sort(buckets, {}, &Bucket::place);
    for (const Bucket& bucket : buckets) issue(bucket, kSend);
    return buckets;
  }

  /// Going back from the end, each gather starts as late as lets it, and all after it, arrive in time.
  std::vector<Nanoseconds> latest_starts(const std::vector<Bucket>& gathers,
                                         const std::vector<Bucket>& results) const {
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

  void place_gathers(std::vector<Bucket>& gathers, const std::vector<Bucket>& results) {
    const std::vector<Nanoseconds> starts = latest_starts(gathers, results);
    std::array<int, kLanes> previous{};
    for (int index = 0; index < count(gathers); ++index) {
      Bucket& bucket = gathers[index];
      const auto in_time =
          static_cast<int>(std::ranges::upper_bound(clock_, starts[index]) - clock_.begin()) - 1;
      const int wanted = std::max({gap_up_to(in_time), bucket.earliest, previous[bucket.lane()]});
      const int place = gap_from(
          slack_.reach(bucket.place, std::min(wanted, bucket.place), bucket.bytes, Transit::of_weight));
      if (place < bucket.place) {
        slack_.take(bucket.place, place, bucket.bytes, Transit::of_weight);
        bucket.place = place;
      }
      previous[bucket.lane()] = bucket.place;
      issue(bucket, kGather);
    }
  }

  void put_off_waits(std::vector<Bucket> gathers, const std::vector<Bucket>& results) {
    std::ranges::stable_sort(gathers, {}, &Bucket::place);
    std::array<Nanoseconds, kLanes> free_at{};
    const auto send = [&](const Bucket& bucket) {
      return free_at[bucket.lane()] = std::max(free_at[bucket.lane()], clock_[bucket.place]) + bucket.time;
    };
    auto gather = gathers.begin();
    for (const Bucket& bucket : results) {
      while (gather != gathers.end() && gather->place <= bucket.place) send(*gather++);
      const Nanoseconds done = send(bucket) + bucket.stretched() - bucket.time;
      const auto in_time = static_cast<int>(std::ranges::lower_bound(clock_, done) - clock_.begin());
      const Transit::Kind kind = bucket.members[0]->kind;
      const int wanted = gap_from(std::clamp(in_time, bucket.place, gaps_.back()));
      const int place = gap_up_to(slack_.reach(bucket.place, wanted, bucket.bytes, kind));
      slack_.take(bucket.place, place, bucket.bytes, kind);
      for (const Transit* member : bucket.members) {
        for (const int index : member->behind)
          keys_[index] = {place, place == bucket.place ? kWaitAtOnce : kWait, issued_++};
      }
    }
  }

  /// The members' first collectives come together, then their second ones.
  void issue(const Bucket& bucket, Turn turn) {
    std::vector<std::tuple<int, bool, int>> steps;
    for (const Transit* member : bucket.members) {
      int collectives = 0;
      for (const int index : member->ahead) {
        const bool is_collective = !program_.commands[index].collectives.empty();
        steps.emplace_back(collectives, is_collective, index);
        collectives += is_collective ? 1 : 0;
      }
    }
    std::ranges::sort(steps);
    for (const auto& step : steps) keys_[std::get<2>(step)] = {bucket.place, turn, issued_++};
  }

  /// By key, but never ahead of what makes a command's operands.
  std::vector<int> order() const {
    std::vector<int> by_key(keys_.size());
    std::iota(by_key.begin(), by_key.end(), 0);
    std::ranges::sort(by_key, {}, [&](int index) { return keys_[index]; });
    std::vector<int> pending(program_.values.size(),
                             kNone);  // The command that makes it, until that has run.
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
  std::vector<Transit> transits_;
  Slack slack_;
  std::vector<int> gaps_;           ///< The ops that stay where they are, and the end.
  std::vector<Nanoseconds> clock_;  ///< When each command would start if transits took no time.
  std::vector<std::tuple<int, Turn, int>> keys_;
  int issued_ = 0;
};

template <class Item>
void reorder(std::vector<Item>& items, const std::vector<int>& order) {
  std::vector<Item> sorted;
  sorted.reserve(items.size());
  for (const int index : order) sorted.push_back(std::move(items[index]));
  items = std::move(sorted);
}

}  // namespace

void overlap_communication(Plan& plan, const CostModel& costs, Program& program) {
  std::vector<Transit> transits = find_transits(plan, program);
  if (transits.empty()) return;
  const auto apply = [&](const std::vector<int>& order) {
    reorder(plan.instructions, order);
    reorder(program.commands, order);
    add_up(plan, costs, program);
  };
  const Nanoseconds before = program.summary.step_time;
  const std::vector<int> order = Placer(plan, costs, program, std::move(transits)).run();
  apply(order);
  if (program.summary.step_time < before &&
      program.summary.peak_memory_bytes <= plan.memory_limit.value_or(INT64_MAX))
    return;
  std::vector<int> back(order.size());
  for (int index = 0; index < count(order); ++index) back[order[index]] = index;
  apply(back);
}

}  // namespace dtplan
