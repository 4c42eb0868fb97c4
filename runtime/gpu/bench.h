#pragma once

#include "runtime/bench_report.h"
#include "runtime/gpu/device/rank_pool.h"

namespace dtplan::runtime::gpu {

struct BenchOptions {
  RankPoolOptions pool;
  int ranks = 1;
  TransportKind transport = TransportKind::automatic;  ///< `automatic` is each one that can be had.
  std::vector<MoveKind> collectives;
  int64_t least_bytes = 1 << 10, max_bytes = 1 << 28;
  int factor = 4;
  bool products = true, copies = true;
};

/// Under a launcher, only rank 0 gets the results. An error after the first sweeps is in the report, with
/// them.
BenchReport bench(Driver& driver, const BenchOptions& options);

/// Every rank calls it together.
std::vector<CollectiveSweep> sweep_collectives(const RankContext& context, TransportKind transport,
                                               const BenchOptions& options);
/// On this rank's GPU alone.
std::vector<KernelTiming> time_kernels(const RankContext& context, const BenchOptions& options);

}  // namespace dtplan::runtime::gpu
