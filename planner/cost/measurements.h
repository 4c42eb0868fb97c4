#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/cost/kernel_time.h"
#include "planner/sharding/move.h"

namespace dtplan {

/// One collective on one group of ranks, over sizes.
struct MeasuredSweep {
  struct Row {
    int64_t bytes;  ///< The larger of a rank's two buffers. Rows of 0 bytes are timed, but send nothing.
    double microseconds;
  };
  std::string source;
  std::string collective;  ///< As nccl-tests names it.
  MoveKind kind = MoveKind::all_reduce;
  int ranks = 0;
  int nodes = 0;  ///< 0 if the log does not say; then the ranks are taken to fill whole nodes.
  int gpus_per_thread = 1;
  std::vector<Row> rows{};
};

/// A matmul, or else a kernel that memory bounds.
struct MeasuredKernel {
  std::string name;
  double microseconds = 0;
  double bytes = 0;
  std::optional<Matmul> product{};
  int width = 0;  ///< Of a matmul's operands, in bytes.
};

struct Measurements {
  struct Device {
    std::string name, source;
  };
  std::vector<MeasuredSweep> sweeps;
  std::vector<MeasuredKernel> kernels;
  std::vector<Device> devices;  ///< Each name once.
  /// Of a GPU, as `dtplan bench` found them; 0 without it.
  int64_t memory_bytes = 0;
  int multiprocessors = 0;
};

}  // namespace dtplan
