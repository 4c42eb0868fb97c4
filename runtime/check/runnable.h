#pragma once

#include "planner/plan/program.h"

namespace dtplan::runtime {

/// Where a plan's ranks run.
struct Hosting {
  /// Under a launcher, how many of the ranks' processes are on this node. 0 if ranks are threads.
  int local_processes = 0;
  bool on_gpus = false;
};

/// The host memory that one process takes to run the plan and to check it.
double process_bytes_to_prove(const Program& program, const Hosting& hosting);

/// Throws, before anything is allocated, if the plan has an op that cannot be run or is too large for this
/// host.
void check_runnable(const Program& program, const Hosting& hosting = {});

/// Throws if the plan has an op that cannot be run.
void check_bodies(const Program& program);

}  // namespace dtplan::runtime
