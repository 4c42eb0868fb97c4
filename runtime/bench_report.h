#pragma once

#include <exception>
#include <string>
#include <vector>

#include "planner/base/units.h"
#include "planner/sharding/move.h"

namespace dtplan {

/// One collective of float32s over sizes, counted as nccl-tests counts it.
struct CollectiveSweep {
  struct Row {
    int64_t bytes, elements;
    Nanoseconds time, time_in_place;
    int64_t wrong;  ///< Elements, over all ranks.
  };
  MoveKind kind;
  std::string transport;
  std::vector<Row> rows;
};

/// An op beside the least that could do its work: a device-to-device copy of as many bytes, or plain cuBLAS.
struct KernelTiming {
  std::string name;
  bool is_product;
  double work;  ///< Floating-point operations of a matmul; otherwise bytes read and written.
  Nanoseconds time, baseline;

  double share_of_baseline() const { return static_cast<double>(baseline) / static_cast<double>(time); }
  /// The share of the baseline's speed that counts as good: a goal, not a measurement.
  double target() const { return is_product ? 0.95 : 0.85; }
};

struct BenchReport {
  struct Rank {
    std::string host, device;  ///< No two nodes have the same `host`.
  };
  std::string versions;
  std::vector<Rank> ranks;
  int gpus = 0;
  int64_t memory_bytes = 0;  ///< Of rank 0's GPU, as is the next.
  int multiprocessors = 0;
  std::vector<CollectiveSweep> sweeps;
  std::vector<KernelTiming> kernels;
  std::vector<std::string> left_out;  ///< What this machine cannot run, and why.
  std::exception_ptr failure;         ///< What ended the run after its first sweeps, if anything did.

  int64_t wrong() const {
    int64_t total = 0;
    for (const CollectiveSweep& sweep : sweeps) {
      for (const CollectiveSweep::Row& row : sweep.rows) total += row.wrong;
    }
    return total;
  }
};

}  // namespace dtplan
