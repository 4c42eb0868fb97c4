#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "planner/ir/dtype.h"

namespace dtplan {

/// Rates are those that large kernels sustain, not data-sheet peaks. A GB is 10^9 bytes.
struct Gpu {
  std::string name;
  int64_t memory_bytes = 0;
  int multiprocessors = 0;
  double memory_gb_per_s = 0;
  double launch_us = 0;
  double peak_half_tflops = 0;  ///< The data sheet's dense rate, which only MFU uses.
  double half_tflops = 0;       ///< Contractions in float16 and bfloat16.
  double float8_tflops = 0;
  double float32_tflops = 0;
  double float64_tflops = 0;
  double attention_share = 0;  ///< Of the contraction rate, which attention reaches on long sequences.
  /// How much longer compute takes while a collective shares the GPU's cores and memory with it.
  double overlap_slowdown = 0;

  bool operator==(const Gpu&) const = default;
};

/// The machine that drives some GPUs.
struct Host {
  int gpus = 0;
  /// What the framework takes to issue an op, and a collective. The GPU waits if it gets ahead.
  double op_us = 0;
  double collective_us = 0;
  /// For each GPU, where one thread drives several. Only measurements are made that way, never plans.
  double enqueue_us = 0;

  bool operator==(const Host&) const = default;
};

/// How NCCL's protocols and algorithms fare on one level. A `_hop` is a multiple of the level's `hop_us`,
/// and a `_rate` a share of its `gb_per_s`.
struct LinkTuning {
  double ll_rate = 0;
  double ll128_hop = 0, ll128_rate = 0;
  double simple_hop = 0;
  double tree_hop = 0, tree_rate = 0;
  double switch_hop = 0, switch_rate = 0;  ///< NVLS. The rate is 0 if the switch cannot sum.
  double peer_hop = 0, all_to_all_rate = 0;
  /// Of a collective whose outermost level this is: the least that a ring's steps on inner levels take, and
  /// the share of their own rates that those levels keep.
  double inner_hop = 0, inner_rate = 0;
  /// Filling the pipeline adds sqrt(ramp_us x transfer time).
  double ramp_us = 0;

  bool operator==(const LinkTuning&) const = default;
};

/// One tier of the network. Consecutive ranks fill a domain before the next one starts.
struct NetworkLevel {
  std::string name;
  int gpus = 0;         ///< In one domain. 0 on the last level, which joins everything.
  double gb_per_s = 0;  ///< Each GPU's share, in one direction.
  double hop_us = 0;    ///< One step of a ring under the low-latency protocol.
  LinkTuning tuning;

  bool operator==(const NetworkLevel&) const = default;
};

struct Cluster {
  std::string name;
  Gpu gpu;
  Host host;
  double collective_launch_us = 0;
  std::vector<NetworkLevel> levels;  ///< From the fastest, inside a node, outwards.

  bool operator==(const Cluster&) const = default;
};

/// The first is the default.
const std::vector<Cluster>& cluster_presets();

/// Throws unless every rate is positive and each level's domains are made of whole domains of the one before.
void check_cluster(const Cluster& cluster);

}  // namespace dtplan
