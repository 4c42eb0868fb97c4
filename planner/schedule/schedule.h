#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "planner/base/arithmetic.h"

namespace dtplan {

/// The parts of a stage's work. Where a schedule has no `weight_gradient` tasks, `backward` is the whole
/// backward pass; else it is only what the earlier stages wait for.
enum class Pass : uint8_t { forward, backward, weight_gradient, update };
constexpr int kPasses = 4;

/// A segment is one pass of one stage.
constexpr int segment_of(int stage, Pass pass) { return stage * kPasses + static_cast<int>(pass); }
constexpr int stage_of(int segment) { return segment / kPasses; }
constexpr Pass pass_of(int segment) { return static_cast<Pass>(segment % kPasses); }
/// Orders segments as one micro-batch goes through them: up the stages, down again, and then the updates.
std::array<int, 3> flow_order(int segment);

/// One segment on one micro-batch. An update counts as the last micro-batch's.
struct Task {
  int stage;
  Pass pass;
  int microbatch;

  int segment() const { return segment_of(stage, pass); }
  bool operator==(const Task&) const = default;
};

/// For each rank of a pipeline, its tasks in order, but for the updates, which end every list.
using Schedule = std::vector<std::vector<Task>>;

enum class ScheduleKind : uint8_t { gpipe, one_f_one_b, interleaved, zb_h1, zb_h2, zb_v, dualpipe_v };
constexpr std::array<std::string_view, 7> kScheduleNames = {"gpipe", "1f1b", "interleaved", "zb-h1",
                                                            "zb-h2", "zb-v", "dualpipe-v"};
inline std::string to_string(ScheduleKind kind) {
  return std::string(kScheduleNames[static_cast<size_t>(kind)]);
}

struct ScheduleShape {
  ScheduleKind kind;
  int ranks, virtual_stages, microbatches;

  int stages() const { return ranks * virtual_stages; }
  bool splits_backward() const { return kind >= ScheduleKind::zb_h1; }
  /// Why there is no such schedule; empty if there is.
  std::string obstacle() const;
};
/// Throws if the shape has an obstacle.
Schedule make_schedule(const ScheduleShape& shape);

/// A rank's tasks as a row of torch.distributed.pipelining's CSV: "0F0,0F1,0B0". Each is a stage, a pass and
/// a micro-batch. A backward task is written I if the row has W tasks.
std::string to_string(const std::vector<Task>& tasks);
std::vector<Task> parse_tasks(std::string_view row);

/// A schedule that is known to finish.
struct Timetable {
  /// Throws a Rejection if a task is missing, repeated or out of turn, or if the ranks would deadlock.
  Timetable(const Schedule& schedule, int stages, int microbatches);

  int ranks, microbatches;
  bool splits_backward = false;
  std::vector<int> rank_of;  ///< By stage.
  /// All ranks' tasks and updates, by when they end if each pass takes one unit of time. A rank receives a
  /// tensor at the place of the task that sends it, so even sends that block cannot deadlock.
  std::vector<Task> order;
  /// By stage: the micro-batches whose activations it holds when its rank holds the most.
  std::vector<int> in_flight;

  int stages() const { return count(rank_of); }
  /// The segment with which a stage is done with a micro-batch.
  int last_repeated(int stage) const {
    return segment_of(stage, splits_backward ? Pass::weight_gradient : Pass::backward);
  }
};

}  // namespace dtplan
