#pragma once

#include <optional>
#include <string>

#include "planner/cost/measurements.h"
#include "planner/io/hardware/nccl_log.h"

namespace dtplan::io {

/// What the user says of the logs that do not say it themselves. Empty or 0 for nothing.
struct LogHints {
  std::string collective;
  int ranks = 0;
  int nodes = 0;
};

/// nccl-tests' name for "AllReduce", "all-to-all", "all_gather_perf" and the like. Throws if dtplan has no
/// such collective.
std::string collective_named(const std::string& typed);
/// Nothing for the tests that time no collective of dtplan's.
std::optional<MoveKind> kind_of_collective(const std::string& name);

/// Works out what the table measured from its header, else from the hints, else from its numbers. Throws if
/// none of them tells. The caller checks that the collective has a kind.
MeasuredSweep sweep_from(const NcclTable& table, const LogHints& hints);

}  // namespace dtplan::io
