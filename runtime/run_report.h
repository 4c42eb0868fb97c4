#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/base/units.h"
#include "planner/ir/array.h"

namespace dtplan {

/// What one rank's GPU spent on a command's compute, or on one of its collectives.
struct TimedSpan {
  int rank;
  int command;
  int collective;      ///< An index into the command's collectives, or -1.
  int64_t bytes;       ///< Of a collective: the larger of the shards before and after.
  bool is_on_network;  ///< Whether it ran on the stream of the collectives that leave the node.
  Nanoseconds median;
  Nanoseconds start, duration;  ///< In the last micro-batch of the last step.
};

/// What running a plan on GPUs measured. Sizes and counts are those of the rank with the most.
struct GpuMeasurement {
  std::string device, transport;
  int ranks = 0;
  int gpus = 0;
  int nodes = 1, planned_nodes = 1;
  std::optional<int> replayed_rank;
  int timed_steps = 0;
  Nanoseconds step_time = 0;  ///< The median of the slowest rank.
  int64_t tensor_bytes = 0;   ///< The peak of the program's values, which is what the plan counts.
  int64_t live_bytes = 0;     ///< The peak with workspaces and temporaries too.
  int64_t arena_bytes = 0;    ///< What was allocated.
  int64_t launches = 0;
  int64_t host_steps = 0;  ///< Equations that have no GPU kernel, and ran on the host.
  std::vector<TimedSpan> spans;

  bool shares_gpus() const { return gpus < ranks; }
};

/// What running a plan showed.
struct RunReport {
  std::vector<std::string> failures;  ///< Empty if the plan is proved.
  double max_abs_error = 0;
  double max_rel_error = 0;
  int64_t bytes_moved = 0;  ///< Counted as the summary's comm_bytes is.
  int64_t peak_bytes = 0;   ///< Of the shards that the fullest rank held.
  Nanoseconds sharded_time = 0;
  Nanoseconds unsharded_time = 0;
  int expected_outputs = 0;   ///< How many outputs had expected values to be held to.
  int checked_gradients = 0;  ///< Against finite differences.
  NamedArrays outputs;        ///< The sharded run's, put together.
  bool is_checked = true;
  std::optional<GpuMeasurement> gpu;

  bool ok() const { return failures.empty(); }
};

}  // namespace dtplan
