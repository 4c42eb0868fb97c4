#pragma once

#include "runtime/executor.h"

namespace dtplan::runtime::cpu {

struct MeshRun {
  std::vector<RankResult> ranks;
  Nanoseconds wall_time = 0;
};

/// Deals the whole `inputs` out, and runs the program on one thread a rank.
MeshRun run_on_threads(const Plan& plan, const Program& program, const std::vector<Array>& inputs,
                       uint64_t seed, const Observer& observer = {});

}  // namespace dtplan::runtime::cpu
