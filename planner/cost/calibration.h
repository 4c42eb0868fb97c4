#pragma once

#include "planner/cost/collectives.h"
#include "planner/cost/measurements.h"

namespace dtplan {

int nodes_of(const MeasuredSweep& sweep, const Cluster& cluster);

/// One for each row.
std::vector<CollectiveModel::Estimate> predict(const MeasuredSweep& sweep, const Cluster& cluster);
/// In microseconds.
double predict(const MeasuredKernel& kernel, const Gpu& gpu);

/// An all-reduce on two nodes may wait for NVLink and not for the NICs. True if no other log crosses them.
bool hides_network_rate(const Measurements& measurements, const Cluster& cluster);

/// The cluster nearest to `start` that explains the measurements, by robust, regularised least squares:
///
///     minimise  sum over rows of pseudo_huber(log(predicted / measured))
///             + sum over figures of (stiffness * log scale)^2
///
/// What the measurements do not show stays as it was.
Cluster calibrate(const Cluster& start, const Measurements& measurements);

}  // namespace dtplan
