#pragma once

#include "runtime/comm/bootstrap.h"
#include "runtime/cpu/collectives.h"
#include "runtime/executor.h"

namespace dtplan::runtime::cpu {

struct MeshRun {
  std::vector<RankResult> ranks;
  Nanoseconds wall_time = 0;
};

struct RankOptions {
  bool symmetric = false;  ///< Collectives run the symmetric-memory kernels, and send no messages.
  Nanoseconds timeout = kDefaultTimeout;
};

/// Deals the whole `inputs` out, and runs the program on one thread a rank.
MeshRun run_on_threads(const Program& program, const std::vector<Array>& inputs, uint64_t seed,
                       const Observer& observer = {}, const RankOptions& options = {});

/// Loads the libraries that the plan's CPU kernels need.
void load_libraries(const Program& program);
std::vector<Array> scatter_inputs(const Program& program, const std::vector<Array>& inputs, int rank);
/// The most that a rank sends in one collective, which is what its symmetric heap must hold.
int64_t largest_message(const Program& program);

}  // namespace dtplan::runtime::cpu
