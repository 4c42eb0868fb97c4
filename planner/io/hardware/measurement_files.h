#pragma once

#include "planner/io/hardware/nccl_sweep.h"

namespace dtplan::io {

/// Logs of nccl-tests, and what `dtplan bench` prints as text or as JSON. Throws if a file has no timings.
Measurements open_measurements(const std::vector<std::string>& paths, const LogHints& hints);

/// The preset of the GPU that the logs name, with their memory size and nodes as full as their fullest.
Cluster preset_for(const Measurements& measurements);

}  // namespace dtplan::io
