#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "planner/ir/dtype.h"

namespace dtplan {

/// Rates are those that real kernels reach, not data-sheet peaks. A GB is 10^9 bytes.
struct Gpu {
  std::string name;
  int64_t memory_bytes = 0;
  double memory_gb_per_s = 0;
  double launch_us = 0;
  double half_tflops = 0;  ///< Contractions in float16 and bfloat16.
  double float32_tflops = 0;
  double float64_tflops = 0;
  /// How much longer compute takes while a collective shares the GPU's cores and memory with it.
  double overlap_slowdown = 0.15;

  bool operator==(const Gpu&) const = default;
};

/// One tier of the network. Consecutive ranks fill a domain before the next one starts.
struct NetworkLevel {
  std::string name;
  int gpus = 0;         ///< In one domain. 0 on the last level, which joins everything.
  double gb_per_s = 0;  ///< Each GPU's share, in one direction.
  double hop_us = 0;

  bool operator==(const NetworkLevel&) const = default;
};

struct Cluster {
  std::string name;
  Gpu gpu;
  double collective_launch_us = 0;
  std::vector<NetworkLevel> levels;  ///< From the fastest, inside a node, outwards.

  bool operator==(const Cluster&) const = default;
};

/// The first is the default.
const std::vector<Cluster>& cluster_presets();

/// Throws unless every rate is positive and each level's domains are made of whole domains of the one before.
void check_cluster(const Cluster& cluster);

}  // namespace dtplan
