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

/// Runs the program on its ranks and the graph on one CPU rank, and holds every replica of every output to
/// the unsharded one and to `expected`, and the bytes that each step moved to those that it was priced at.
RunReport prove(const Program& program, const std::vector<Array>& inputs, const NamedArrays& expected,
                uint64_t seed, Launcher launcher = {});

}  // namespace dtplan::runtime
