#pragma once

#include <filesystem>

#include "planner/plan/program.h"

namespace dtplan::runtime {

/// An estimate, on the safe side, of the host memory that all the program's ranks take together.
double host_bytes_to_run(const Program& program);

/// What the processes of this job can still use on this node: its free memory, within the limit of each
/// cgroup that this process is in or under. `root` is where /proc and /sys are.
double available_node_bytes(const std::filesystem::path& root = "/");

/// What this process can still use, if it is one of `processes` that need as much.
double available_host_bytes(int processes = 1);

}  // namespace dtplan::runtime
