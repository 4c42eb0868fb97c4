#pragma once

#include "runtime/comm/thread_group.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/cpu/ranks.h"

namespace dtplan::runtime::cpu {

/// A base class, since a CpuBackend needs its collectives to exist before it does.
struct LoneRank {
  ThreadGroup group{1};
  std::unique_ptr<Collectives> collectives = collectives_over(group.member(0));
};

/// The backend of an unsharded plan, for the checks that derive from it to change what it computes.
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
