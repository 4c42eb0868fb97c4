#pragma once

#include <vector>

#include "planner/plan/program.h"
#include "planner/schedule/replay.h"

namespace dtplan {

/// Work in one lane runs in order, and beside that of the others.
enum class Lane : uint8_t {
  compute,
  node,     ///< Collectives whose groups stay inside the network's first level.
  network,  ///< Those that leave it.
};
constexpr int kLanes = 3;

/// The share of compute that an estimate, made before any simulation, lets collectives hide behind. It is
/// under 1 because the first gathers and the last reductions have no compute beside them.
constexpr double kHidingShare = 0.8;

Lane lane_of(AxisSet axes, const Mesh& mesh, const Cluster& cluster);

/// When each command runs. A collective is issued when compute reaches its place in the program, and compute
/// waits for it only when it needs the result.
struct Timeline {
  struct Span {
    int command;
    Nanoseconds start, end;
    Lane lane;
  };
  /// The last micro-batch, which ends the step. Its times count from its own start. So that every command
  /// is seen, it has the gathers of held weights too; and of pairs, it is a backward pass beside a forward
  /// one.
  std::vector<Span> spans;
  Nanoseconds earlier_microbatch = 0;  ///< What the others take, in the mean.
  Nanoseconds step_time = 0;
  /// Of a pipeline. Its `spans` are then one micro-batch's way through the stages, with no waits between
  /// them.
  Replay tasks{};
};

/// A discrete-event simulation of one rank, in program order. Each command starts at
///
///     max(its lane is free, its operands are ready, the host has issued it)
///
/// and compute is slowed by Gpu::overlap_slowdown while a collective runs beside it. In a pipeline, each
/// segment is simulated so, and the schedule is replayed with those times.
Timeline simulate(const Program& program);

}  // namespace dtplan
