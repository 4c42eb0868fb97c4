#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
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
  /// The rest change nothing as they start, so a cluster that lacks them is priced as it always was.
  double flash2_share = 0;        ///< `attention_share` under FlashAttention 2, if that is another.
  double attention_start_us = 0;  ///< What an attention kernel takes beyond a launch, however small it is.
  double tf32_tflops = 0;
  /// How much faster tensor cores run in short bursts, before the power limit lowers the clock.
  double burst_speedup = 1;
  bool has_block_scales = false;         ///< Its tensor cores take MXFP8.
  bool is_burst = false;                 ///< The step is priced so.
  std::vector<std::string> estimated{};  ///< The figures that were neither measured nor fitted, by name.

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
  bool is_estimated = false;

  bool operator==(const NetworkLevel&) const = default;
};

enum class AttentionLibrary : uint8_t { cudnn, flash2 };
constexpr std::array<std::string_view, 2> kAttentionLibraryNames = {"cudnn", "flash2"};

/// How tokens reach their experts.
enum class Dispatcher : uint8_t {
  deepep,    ///< Once to each node and each rank that has any of them.
  alltoall,  ///< Once for each expert, sorted before and after.
};
constexpr std::array<std::string_view, 2> kDispatcherNames = {"deepep", "alltoall"};

/// How attention may run on a split sequence, along any axis but the one named tp.
enum class ContextMethod : uint8_t {
  any,
  ring,        ///< By rows, and as a Ring where that is faster.
  all_gather,  ///< By rows, on gathered keys and values.
  all_to_all,  ///< By heads, as in DeepSpeed-Ulysses.
};
constexpr std::array<std::string_view, 4> kContextNames = {"auto", "ring", "all-gather", "all-to-all"};

/// Communication that a trainer may hide behind compute.
enum class Overlap : uint8_t {
  gradients,  ///< Their reductions, and the gathers of sharded weights. A plan's own order does this.
  matmuls,    ///< An activation's gather or reduce-scatter, as a Ring with its own matmuls.
  updates,    ///< The gather of updated weights, under the next step's first forward pass.
  experts,    ///< One micro-batch's all-to-alls, under another's compute.
  attention,  ///< Keys and values, and their gradients, as a Ring with the attention.
};
constexpr std::array<std::string_view, 5> kOverlapNames = {"gradients", "matmuls", "updates", "experts",
                                                           "attention"};

/// What the software that runs a plan adds to its costs, or takes off. As it starts, it is dtplan's own
/// runtime.
struct Framework {
  std::string name = "dtplan";
  AttentionLibrary attention = AttentionLibrary::cudnn;
  std::array<bool, kOverlapNames.size()> overlaps{true, true, false, false, true};
  /// The share of a collective that the overlap of updates or experts takes off the step, where there is
  /// compute to hide it. It is 0 if the framework does just as a plan says; see microbatches.h.
  double hidden_share = 0;
  /// What the allocator reserves beyond live tensors, as a share of them. PyTorch's takes 3% to 9%, and a
  /// limit has to hold in the bad case.
  double allocator_waste = 0.09;
  double dispatch_us = 0;  ///< How long the GPU stands still while the host reads the experts' counts.
  /// How much of the imbalance of causal rows it takes away, by dealing them out in an order of its own.
  double causal_balance = 0;
  bool fuses = false;  ///< Its kernels are fused whatever the flags say.
  bool uses_tf32 = false;
  bool keeps_half_gradients = false;  ///< Beside their float32 sums.
  bool broadcasts_updates = false;    ///< Each rank's share in turn, in place of a gather.
  bool clips_gradients = false;       ///< By their joint norm, before the update.
  /// In a node, copy engines move a ring's pieces straight into their places, and so slow no compute.
  bool uses_copy_engines = false;
  bool fuses_accumulation = false;  ///< A weight's gradient is added to its sum by the matmul that makes it.
  bool keeps_fp8_inputs = false;    ///< What only fp8 matmuls need later is saved in fp8.
  /// A hand-written layout's experts are split along its expert axis and all the axes inside that.
  bool folds_experts = false;
  /// It is a compiler, which takes a plan as annotations; see xla_limits.h.
  bool is_annotated = false;
  Dispatcher dispatcher = Dispatcher::deepep;
  ContextMethod context = ContextMethod::any;

  bool has(Overlap kind) const { return overlaps[static_cast<size_t>(kind)]; }
  /// Whether it hides more than a plan's own steps say.
  bool overlaps_more() const { return hidden_share > 0 && (has(Overlap::updates) || has(Overlap::experts)); }
  /// Whether it has this overlap where a plan asks for it, and only there.
  bool follows_plan_in(Overlap kind) const { return hidden_share == 0 && has(kind); }
  bool operator==(const Framework&) const = default;
};

struct Cluster {
  std::string name;
  Gpu gpu;
  Host host;
  double collective_launch_us = 0;
  std::vector<NetworkLevel> levels;  ///< From the fastest, inside a node, outwards.
  Framework framework{};

  bool operator==(const Cluster&) const = default;
};

/// The GPU with the rates that its kernels reach under the cluster's framework and load.
Gpu running_gpu(const Cluster& cluster);

/// Throws unless every rate is positive and each level's domains are made of whole domains of the one before.
void check_cluster(const Cluster& cluster);

}  // namespace dtplan
