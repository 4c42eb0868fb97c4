#pragma once

#include "runtime/comm/bootstrap.h"
#include "runtime/comm/thread_group.h"
#include "runtime/cpu/collectives.h"
#include "runtime/cpu/cpu_backend.h"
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

/// Scatters the whole `inputs`, and runs the program with a thread for each rank.
MeshRun run_on_threads(const Program& program, const std::vector<Array>& inputs, uint64_t seed,
                       const Observer& observer = {}, const RankOptions& options = {});

/// Loads the libraries that the plan's CPU kernels need.
void load_libraries(const Program& program);
std::vector<Array> scatter_inputs(const Program& program, const std::vector<Array>& inputs, int rank);
/// The most that a rank sends in one collective, which is what its symmetric heap must hold.
int64_t largest_message(const Program& program);

/// A base class, since a CpuBackend needs its collectives to exist before it does.
struct LoneRank {
  ThreadGroup group{1};
  std::unique_ptr<Collectives> collectives = collectives_over(group.member(0));
};

/// The backend of an unsharded program. Checks derive from it to change what it computes.
class LoneBackend : private LoneRank, public CpuBackend {
 public:
  LoneBackend() : CpuBackend(*collectives) {}

  /// Runs the program on this thread, and gives its outputs.
  std::vector<Array> run(const Program& program, const std::vector<Array>& inputs, uint64_t seed) {
    load_libraries(program);
    return execute(program, 0, *this, inputs, seed, {}).outputs;
  }
};

}  // namespace dtplan::runtime::cpu
