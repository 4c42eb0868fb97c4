#include "planner/plan/overlap/overlap.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "planner/plan/overlap/async_reshards.h"
#include "planner/plan/overlap/headroom.h"
#include "planner/plan/program_totals.h"

namespace dtplan {
namespace {

/// Durations are stretched by this much, since a transit that ends early costs only memory.
constexpr double kMargin = 1.2;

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
    std::vector<Convoy> gathers = weight_convoys();
    std::vector<Convoy> results = result_convoys(Transit::of_result);
    place_gathers(gathers, results);
    put_off_waits(gathers, results);
    put_off_waits({}, result_convoys(Transit::of_sum));
    return order();
  }

 private:
  enum Turn : uint8_t { kWait, kGather, kSend, kWaitAtOnce, kInPlace };

  /// Transits that go together, with a bucket for each of their collectives.
  struct Convoy {
    std::vector<const Transit*> members;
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

  bool is_small(const Convoy& convoy) const {
    return std::ranges::all_of(convoy.buckets, [&](const Bucket& bucket) { return bucket.is_small(costs_); });
  }
  bool takes(const Convoy& convoy, const Transit& transit) const {
    return std::ranges::equal(
        convoy.buckets, transit.collectives,
        [&](const Bucket& bucket, const Bucket& own) { return bucket.takes(own, costs_); });
  }

  static Convoy* latest_like(std::vector<Convoy>& convoys, const Transit& transit) {
    const auto found = std::find_if(convoys.rbegin(), convoys.rend(), [&](const Convoy& convoy) {
      return std::ranges::equal(convoy.buckets, transit.collectives, {}, &Bucket::move, &Bucket::move) &&
             convoy.members[0]->is_once == transit.is_once;
    });
    return found == convoys.rend() ? nullptr : &*found;
  }

  void join(Convoy& convoy, const Transit& transit, int64_t bytes) const {
    convoy.buckets.resize(transit.collectives.size());
    convoy.time = 0;
    for (size_t step = 0; step < convoy.buckets.size(); ++step) {
      convoy.buckets[step] = transit.collectives[step].with(convoy.buckets[step]);
      convoy.time += convoy.buckets[step].time(costs_);
    }
    convoy.members.push_back(&transit);
    convoy.bytes += bytes;
    convoy.earliest = std::max(convoy.earliest, transit.after + 1);
  }

  bool try_holding(int from, int to, int64_t bytes, Transit::Kind kind) {
    if (slack_.reach(from, to, bytes, kind) != to) return false;
    slack_.take(from, to, bytes, kind);
    return true;
  }

  /// A convoy of weights is due where its first member is.
  std::vector<Convoy> weight_convoys() {
    std::vector<Convoy> convoys;
    for (const Transit& transit : transits_) {
      if (transit.kind != Transit::of_weight) continue;
      Convoy* convoy = latest_like(convoys, transit);
      if (convoy == nullptr || transit.after >= convoy->place || !takes(*convoy, transit) ||
          !try_holding(transit.ahead.back(), convoy->place, transit.made_bytes, transit.kind))
        convoy = &convoys.emplace_back(Convoy{{}, transit.ahead[0]});
      join(*convoy, transit, transit.made_bytes);
    }
    return convoys;
  }

  /// A convoy of results leaves when its last member is made.
  std::vector<Convoy> result_convoys(Transit::Kind kind) {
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
    std::vector<Convoy> convoys;
    for (const auto& [place, transit] : ready) {
      Convoy* convoy = latest_like(convoys, *transit);
      if (convoy == nullptr || !is_small(*convoy) || !try_holding(convoy->place, place, convoy->bytes, kind))
        convoy = &convoys.emplace_back();
      convoy->place = place;
      join(*convoy, *transit, transit->behind.empty() ? 0 : transit->source_bytes + transit->made_bytes);
    }
    std::ranges::stable_sort(convoys, {}, &Convoy::place);
    for (const Convoy& convoy : convoys) issue(convoy, kSend);
    return convoys;
  }

  /// Going back from the end, each gather starts as late as lets it, and all after it, arrive in time.
  std::vector<Nanoseconds> latest_starts(const std::vector<Convoy>& gathers,
                                         const std::vector<Convoy>& results) const {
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

  void place_gathers(std::vector<Convoy>& gathers, const std::vector<Convoy>& results) {
    const std::vector<Nanoseconds> starts = latest_starts(gathers, results);
    std::array<int, kLanes> previous{};
    for (int index = 0; index < count(gathers); ++index) {
      Convoy& convoy = gathers[index];
      const auto in_time =
          static_cast<int>(std::ranges::upper_bound(clock_, starts[index]) - clock_.begin()) - 1;
      const int wanted = std::max({gap_up_to(in_time), convoy.earliest, previous[convoy.lane()]});
      const int place = gap_from(
          slack_.reach(convoy.place, std::min(wanted, convoy.place), convoy.bytes, Transit::of_weight));
      if (place < convoy.place) {
        slack_.take(convoy.place, place, convoy.bytes, Transit::of_weight);
        convoy.place = place;
      }
      previous[convoy.lane()] = convoy.place;
      issue(convoy, kGather);
    }
  }

  void put_off_waits(std::vector<Convoy> gathers, const std::vector<Convoy>& results) {
    std::ranges::stable_sort(gathers, {}, &Convoy::place);
    std::array<Nanoseconds, kLanes> free_at{};
    const auto send = [&](const Convoy& convoy) {
      return free_at[convoy.lane()] = std::max(free_at[convoy.lane()], clock_[convoy.place]) + convoy.time;
    };
    auto gather = gathers.begin();
    for (const Convoy& convoy : results) {
      while (gather != gathers.end() && gather->place <= convoy.place) send(*gather++);
      const Nanoseconds done = send(convoy) + convoy.stretched() - convoy.time;
      const auto in_time = static_cast<int>(std::ranges::lower_bound(clock_, done) - clock_.begin());
      const Transit::Kind kind = convoy.members[0]->kind;
      const int wanted = gap_from(std::clamp(in_time, convoy.place, gaps_.back()));
      const int place = gap_up_to(slack_.reach(convoy.place, wanted, convoy.bytes, kind));
      slack_.take(convoy.place, place, convoy.bytes, kind);
      for (const Transit* member : convoy.members) {
        for (const int index : member->behind)
          keys_[index] = {place, place == convoy.place ? kWaitAtOnce : kWait, issued_++};
      }
    }
  }

  /// The members' first collectives come together, then their second ones.
  void issue(const Convoy& convoy, Turn turn) {
    std::vector<std::tuple<int, bool, int>> steps;
    for (const Transit* member : convoy.members) {
      int collectives = 0;
      for (const int index : member->ahead) {
        const bool is_collective = !program_.commands[index].collectives.empty();
        steps.emplace_back(collectives, is_collective, index);
        collectives += is_collective ? 1 : 0;
      }
    }
    std::ranges::sort(steps);
    for (const auto& step : steps) keys_[std::get<2>(step)] = {convoy.place, turn, issued_++};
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
  std::vector<Transit> transits_;
  Slack slack_;
  std::vector<int> gaps_;           ///< The ops that stay where they are, and the end.
  std::vector<Nanoseconds> clock_;  ///< When each command would start if transits took no time.
  /// By command: its place, its turn there, and its order within that turn.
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
      program.summary.tensor_bytes() <= plan.memory_limit.value_or(INT64_MAX))
    return;
  std::vector<int> back(order.size());
  for (int index = 0; index < count(order); ++index) back[order[index]] = index;
  apply(back);
}

}  // namespace dtplan
