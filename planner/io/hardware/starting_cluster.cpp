#include <algorithm>

#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/cost/calibration.h"
#include "planner/cost/hardware/gpu_models.h"
#include "planner/cost/hardware/presets.h"
#include "planner/io/hardware/measurement_files.h"
#include "planner/io/text/escapes.h"

namespace dtplan::io {
namespace {

/// How many times longer than predicted the largest row takes. 1 if latency may be what decides it.
double slowdown_of(const MeasuredSweep& sweep, const Cluster& cluster) {
  constexpr int64_t kBandwidthBoundBytes = 16 << 20;  // Takes far longer than any latency on a slow link.
  const auto largest = std::ranges::max_element(sweep.rows, {}, &MeasuredSweep::Row::bytes);
  if (largest->bytes < kBandwidthBoundBytes) return 1;
  return largest->microseconds / predict(sweep, cluster)[largest - sweep.rows.begin()].microseconds;
}

/// A GPU of no known model, if `dtplan bench` has given its memory and timed its matmuls and copies.
std::optional<Cluster> cluster_as_measured(const Measurements& measurements) {
  // PCIe is about a tenth as fast as NVLink, and the slowest NVLink about half as fast as the fastest.
  constexpr double kPcieSlowdown = 4;
  Cluster cluster = default_cluster();
  double speed = 0;
  bool has_copies = false;
  for (const MeasuredKernel& kernel : measurements.kernels) {
    if (kernel.width == 2) speed = std::max(speed, predict(kernel, cluster.gpu) / kernel.microseconds);
    has_copies = has_copies || !kernel.product;
  }
  if (measurements.memory_bytes == 0 || speed == 0 || !has_copies) return std::nullopt;
  cluster.gpu.name = measurements.devices.front().name;
  cluster.name = lowercase(cluster.gpu.name);
  cluster.gpu.peak_half_tflops *= speed;
  scale_matmuls(cluster.gpu, speed);
  for (const MeasuredSweep& sweep : measurements.sweeps) {
    if (const double slowdown = slowdown_of(sweep, cluster); sweep.nodes == 1 && slowdown > kPcieSlowdown) {
      const double gb_per_s = cluster.levels.front().gb_per_s / slowdown;
      set_fabric("pcie", cluster);
      cluster.levels.front().gb_per_s = gb_per_s;
    }
  }
  return cluster;
}

Cluster cluster_of_devices(const Measurements& measurements, bool is_kept) {
  const Cluster& fallback = default_cluster();
  if (measurements.devices.empty()) {
    logging::warn(
        "the logs do not name their GPU, so the figures start from those of {}; --cluster names another",
        fallback.name);
    return fallback;
  }
  const auto& [name, source] = measurements.devices.front();
  std::optional<Cluster> cluster = cluster_of_gpu(name);
  for (const Measurements::Device& other : measurements.devices) {
    if (other.name == name || (cluster && cluster_of_gpu(other.name) == cluster)) continue;
    throw InputError(
        "{} is of the {} and {} of the {}, but a cluster has one kind of GPU; calibrate them apart, or say "
        "which with --cluster",
        source, name, other.source, other.name);
  }
  if (!cluster) cluster = cluster_as_measured(measurements);
  if (cluster) return *cluster;
  if (is_kept) {
    throw InputError(
        "{}: dtplan has no figures for the {}; add the output of 'dtplan bench', which measures them, or "
        "give "
        "them with --cluster, in a file such as "
        R"({{"base": "h100", "gpu": {{"memory_bytes": 47e9, "memory_gb_per_s": 700, "half_tflops": 190}}}})",
        source, name);
  }
  logging::warn("dtplan has no figures for the {}, so it predicts with those of {}", printable(name),
                fallback.name);
  return fallback;
}

}  // namespace

Cluster starting_cluster(const Measurements& measurements, bool is_kept) {
  Cluster cluster = cluster_of_devices(measurements, is_kept);
  if (measurements.memory_bytes > 0) cluster.gpu.memory_bytes = measurements.memory_bytes;
  if (measurements.multiprocessors > 0) cluster.gpu.multiprocessors = measurements.multiprocessors;
  // A run on several nodes with several GPUs in each is taken to have filled them.
  int fullest = 0;
  bool fills_nodes = false;
  for (const MeasuredSweep& sweep : measurements.sweeps) {
    const int per_node =
        sweep.nodes == 0 ? std::min(sweep.ranks, cluster.host.gpus) : sweep.ranks / sweep.nodes;
    fullest = std::max(fullest, per_node);
    fills_nodes = fills_nodes || (sweep.nodes > 1 && per_node > 1);
  }
  if ((fills_nodes || fullest > cluster.host.gpus) && cluster.levels.front().gpus == cluster.host.gpus)
    cluster.levels.front().gpus = cluster.host.gpus = fullest;
  return cluster;
}

void check_assumed_nodes(const Measurements& measurements, const Cluster& cluster) {
  // Two nodes of four H100s with a NIC each take 1.9 times as long as one node of eight.
  constexpr double kTooSlow = 1.5;
  for (const MeasuredSweep& sweep : measurements.sweeps) {
    if (sweep.nodes > 0 || nodes_of(sweep, cluster) > 1 || cluster.levels.size() == 1) continue;
    if (const double slowdown = slowdown_of(sweep, cluster); slowdown > kTooSlow) {
      throw InputError(
          "{}: it lists no hosts, and its {} takes {:.1f} times as long as one node of {} would; say how "
          "many "
          "nodes its {} ranks were on with --nodes",
          sweep.source, sweep.collective, slowdown, cluster.name, sweep.ranks);
    }
  }
}

}  // namespace dtplan::io
