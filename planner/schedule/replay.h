#pragma once

#include <vector>

#include "planner/base/units.h"
#include "planner/schedule/schedule.h"

namespace dtplan {

/// What one run of a segment takes.
struct SegmentCost {
  struct Send {
    int to;             ///< The first segment that reads it.
    Nanoseconds ready;  ///< From the task's start.
    Nanoseconds time;
  };
  Nanoseconds time = 0;
  Nanoseconds trailing = 0;  ///< Of collectives that go on after it, and that only the update waits for.
  std::vector<Send> sends{};
};

/// When each task of a pipeline runs.
struct Replay {
  struct Span {
    Nanoseconds start, end;
  };
  std::vector<Span> spans;        ///< Parallel to Timetable::order.
  std::vector<Nanoseconds> busy;  ///< By rank: all but its waits for other stages.
  Nanoseconds step_time = 0;
};

/// A task starts when its rank is free and what it receives has arrived. A rank's sends go one at a time,
/// beside its compute. The costs are by segment, for the last micro-batch for the others, and
/// for the first if it differs.
Replay replay(const Timetable& table, const std::vector<SegmentCost>& earlier,
              const std::vector<SegmentCost>& last, const std::vector<SegmentCost>& first = {});

/// Has each stage end its forward task with a send to the next, and its backward task with one to the stage
/// before. `times` are by stage, for what goes to and comes from the next.
void chain_stages(const std::vector<Nanoseconds>& times, std::vector<SegmentCost>& costs);

}  // namespace dtplan
