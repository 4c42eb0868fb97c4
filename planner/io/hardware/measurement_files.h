#pragma once

#include "planner/cost/cluster.h"
#include "planner/cost/measurements.h"
#include "planner/io/hardware/nccl_sweep.h"

namespace dtplan::io {

/// What nccl-tests and `dtplan bench` write, as text or as JSON. Throws if a file has no timings, or has
/// those of a collective that gave wrong values.
Measurements open_measurements(const std::vector<std::string>& paths, const LogHints& hints);

/// A cluster of the GPU that the logs name, with nodes as full as their fullest. If it `is_kept`, as a fit's
/// start or a file, a GPU that neither dtplan nor the logs describe is refused.
Cluster starting_cluster(const Measurements& measurements, bool is_kept);

/// Throws if a log with no list of hosts would be taken for one node of the cluster, and is too slow for one.
void check_assumed_nodes(const Measurements& measurements, const Cluster& cluster);

}  // namespace dtplan::io
