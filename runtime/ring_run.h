#pragma once

#include <functional>
#include <vector>

#include "planner/plan/program.h"
#include "runtime/backend.h"

namespace dtplan::runtime {

/// Of one command of a ring.
struct RingOutcome {
  std::vector<Array> made;  ///< With no storage for a view, and for a value that is never whole.
  int64_t bytes_received = 0;
};

/// Runs the Ring that begins at command `begin`. `shard_of` gives the values that were made before it.
std::vector<RingOutcome> run_ring(const Program& program, int begin, int rank, Backend& backend,
                                  const std::function<Array(int value)>& shard_of);

}  // namespace dtplan::runtime
