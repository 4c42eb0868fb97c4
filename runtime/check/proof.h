#pragma once

#include <functional>
#include <vector>

#include "planner/plan/program.h"
#include "runtime/cpu/ranks.h"
#include "runtime/run_report.h"

namespace dtplan::runtime {

/// How the sharded program is run. By default, on a thread a rank.
struct Launcher {
  /// Gives every rank's result.
  std::function<cpu::MeshRun(const Observer&)> run;
  bool can_observe = true;  ///< Whether all ranks are in this process.
};

/// Differential testing: runs the program on its ranks, and the graph unsharded on one CPU rank. Every
/// replica of every output must match the unsharded one and `expected` (see Tolerance), each command must
/// move the bytes that it was priced at, and no rank may hold more than the planned peak.
RunReport prove(const Program& program, const std::vector<Array>& inputs, const NamedArrays& expected,
                uint64_t seed, Launcher launcher = {});

}  // namespace dtplan::runtime
