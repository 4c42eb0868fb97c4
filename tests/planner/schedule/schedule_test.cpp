#include "planner/schedule/schedule.h"

#include "planner/schedule/replay.h"
#include "tests/support/catch.h"

using namespace dtplan;

namespace {

Timetable timetable_of(const ScheduleShape& shape) {
  return {make_schedule(shape), shape.stages(), shape.microbatches};
}

/// With one unit of time for a stage's forward pass, and for each of its two gradients.
Nanoseconds unit_bubble(const Timetable& table) {
  std::vector<SegmentCost> costs(static_cast<size_t>(table.stages()) * kPasses);
  for (int stage = 0; stage < table.stages(); ++stage) {
    costs[segment_of(stage, Pass::forward)].time = 1;
    costs[segment_of(stage, Pass::backward)].time = 1;
    costs[table.last_repeated(stage)].time += 1;
  }
  chain_stages(std::vector<Nanoseconds>(table.stages()), costs);
  const Replay replayed = replay(table, costs, costs);
  return replayed.step_time - replayed.busy[0];
}

/// In micro-batches of one stage.
int held_on(const Timetable& table, int rank) {
  int held = 0;
  for (int stage = 0; stage < table.stages(); ++stage)
    held += table.rank_of[stage] == rank ? table.in_flight[stage] : 0;
  return held;
}

}  // namespace

TEST_CASE("each schedule's bubble and memory are those of its formula") {
  const int p = GENERATE(2, 3, 4, 8);
  const int m = p * GENERATE(2, 3, 5);
  const int v = GENERATE(2, 3);
  CAPTURE(p, m, v);
  const auto check = [&](ScheduleKind kind, int chunks, int bubble, const auto& held) {
    CAPTURE(to_string(kind));
    const Timetable table = timetable_of({kind, p, chunks, m});
    CHECK(unit_bubble(table) == bubble);
    for (int rank = 0; rank < p; ++rank) CHECK(held_on(table, rank) == held(rank));
  };
  check(ScheduleKind::gpipe, 1, 3 * (p - 1), [&](int) { return m; });
  check(ScheduleKind::one_f_one_b, 1, 3 * (p - 1), [&](int r) { return p - r; });
  check(ScheduleKind::interleaved, v, 3 * (p - 1),
        [&](int r) { return std::min(m * v, (v - 1) * p + 2 * (p - 1 - r) + 1); });
  check(ScheduleKind::zb_h1, 1, p - 1, [&](int) { return p; });
  check(ScheduleKind::zb_h2, 1, p - 1, [&](int) { return 2 * p - 1; });
  // All ranks end the step together, so the time that the first micro-batch takes to reach the last is left.
  check(ScheduleKind::zb_v, 2, p - 1, [&](int) { return 2 * p; });
  check(ScheduleKind::dualpipe_v, 2, p - 1, [&](int) { return 2 * p + 1; });
}

TEST_CASE("every schedule that can be made finishes, and reads back from its text") {
  for (int kind = 0; kind < count(kScheduleNames); ++kind) {
    for (int index = 0; index < 5 * 3 * 13; ++index) {
      const ScheduleShape shape{static_cast<ScheduleKind>(kind), 1 + index % 5, 1 + index / 5 % 3,
                                1 + index / 15};
      if (!shape.obstacle().empty()) continue;
      CAPTURE(kind, shape.ranks, shape.virtual_stages, shape.microbatches);
      CHECK_NOTHROW(timetable_of(shape));
      for (const std::vector<Task>& row : make_schedule(shape)) CHECK(parse_tasks(to_string(row)) == row);
    }
  }
}

TEST_CASE("a schedule that cannot run is rejected, with the task at fault") {
  const auto [first, second, reason] = GENERATE(table<std::string, std::string, std::string>({
      {"0F0,0B0,0F1,0B1", "1F0,1F1,1B0,1B1",
       "deadlock: rank 0 waits at 0B0 for 1B0, rank 1 waits at 1F1 for 0F1"},
      {"0F0,0F1,0B0", "1F0,1B0,1F1,1B1", "lacks the task 0B1"},
      {"0F1,0F0,0B0,0B1", "1F0,1B0,1F1,1B1", "micro-batch 0 is next"},
      {"0F0,0F1,0B0,0B1", "1F0,1I0,1W0,1F1,1I1,1W1", "lacks the task 0W0"},
      {"0F0,0F1,0B0,0B1,1B1", "1F0,1B0,1F1", "rank 0 of the pipeline has the task 1B1"},
      {"0F0,0F1,0B0,0B1,2F0", "1F0,1B0,1F1,1B1", "there are 2 stages"},
      {"0F0,F1", "", "'F1' is not a task"},
  }));
  CHECK_THROWS_WITH(Timetable({parse_tasks(first), parse_tasks(second)}, 2, 2), says(reason));
}
