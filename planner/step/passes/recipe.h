#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "planner/ir/body.h"
#include "planner/schedule/schedule.h"

namespace dtplan {

/// Bounds on input, far above real use.
constexpr int kMaxMicrobatches = 4096, kMaxStages = 1024, kMaxLossChunks = 256, kMaxKeyHeadCopies = 1024;
constexpr double kMaxExpertImbalance = 1024;

enum class Optimizer : uint8_t { none, sgd, adamw };

/// Activation checkpointing: how much of a block's forward pass runs again in the backward pass. Each level
/// keeps less than the one before.
enum class Recompute : uint8_t {
  none,
  pointwise,  ///< Keeps the results of matmuls and of attention.
  selective,  ///< Keeps those of attention and of every second matmul, but no expert's.
  mlp,        ///< Keeps all up to attention's projection, and nothing after. It is never chosen unasked.
  full,       ///< Keeps only the block's input.
};

/// The stages of a pipeline, and when they run.
struct Pipeline {
  ScheduleKind kind;  ///< What made `schedule`.
  /// By stage: the first of the user's graph's forward nodes that it has. They do not fall, and begin at 0.
  std::vector<int> starts;
  std::vector<Recompute> recompute;  ///< By stage.
  Schedule schedule;

  int stages() const { return count(starts); }
  int virtual_stages() const { return stages() / count(schedule); }
  int stage_of_origin(int node) const;
  bool operator==(const Pipeline&) const = default;
};

/// How a graph becomes the step that runs. See make_step().
struct Recipe {
  Optimizer optimizer = Optimizer::none;
  /// With an optimizer, 16-bit parameters get float32 master weights, state and gradient reduction.
  bool is_mixed = true;
  bool is_fused = false;  ///< Chains of pointwise ops are compiled into one kernel.
  int microbatches = 1;
  /// The first `recomputed_blocks` of the graph's repeated blocks are at `recompute`, and the rest at
  /// `others`.
  Recompute recompute = Recompute::none;
  int recomputed_blocks = 0;
  Recompute others = Recompute::none;
  /// Set if mixtures of experts are raised to ragged tensors; see Ragged::imbalance.
  std::optional<double> expert_imbalance{};
  /// A load-balancing loss is the mean of each micro-batch's own, and not that of the whole batch.
  bool balances_microbatches = false;
  /// No fused chain goes through a scalar, so that the chains of several losses stay apart.
  bool separates_losses = false;
  /// With one, its stages say what is recomputed.
  std::optional<Pipeline> pipeline{};
  Fp8 fp8 = Fp8::none;
  /// In mixed precision, gradients are summed and reduced in their parameters' dtype all the same.
  bool sums_in_half = false;
  bool fuses_loss = true;   ///< If not, fusion leaves the ops on the logits alone.
  bool fuses_model = true;  ///< If not, it leaves all others alone.
  int loss_chunks = 1;      ///< See with_chunked_loss().
  int key_head_copies = 1;  ///< See with_key_head_copies().

  bool recomputes() const { return max_recompute() != Recompute::none; }
  /// The highest level that any block is at.
  Recompute max_recompute() const;
  /// Whether the step is the graph itself.
  bool is_plain() const {
    return optimizer == Optimizer::none && !is_fused && microbatches == 1 && !recomputes() &&
           !expert_imbalance && !pipeline && fp8 == Fp8::none && loss_chunks == 1 && key_head_copies == 1;
  }
  bool operator==(const Recipe&) const = default;
};

/// The recipes that the planner may choose from. It searches over each field that is empty.
struct RecipeOptions {
  Optimizer optimizer = Optimizer::none;
  bool is_mixed = true;
  bool is_fused = false;
  std::optional<int> microbatches = 1;
  std::optional<Recompute> recompute = Recompute::none;
  /// Published runs with a learned router are 4% to 20% slower than those with forced balance.
  double expert_imbalance = 1.1;
  bool balances_microbatches = false;
  /// The next three are for a mesh with a pipeline.
  std::optional<ScheduleKind> schedule{};
  std::optional<int> virtual_stages{};
  std::vector<int>
      stage_layers{};  ///< By stage; the first also has what comes before them, and the last the head.

  Fp8 fp8 = Fp8::none;
  bool sums_in_half = false;
  bool fuses_loss = true, fuses_model = true;
  std::optional<int> loss_chunks = 1;
  std::optional<int> key_head_copies = 1;

  double recomputed_share = 1;  ///< Of the blocks, where `recompute` is given and there is no pipeline.
  /// If set, only the schedules that it takes are tried, and stages are whole layers.
  std::function<bool(const ScheduleShape&)> allows{};

  bool asks_for_pipeline() const { return schedule || virtual_stages || !stage_layers.empty(); }
};

constexpr std::array<std::string_view, 3> kOptimizerNames = {"none", "sgd", "adamw"};
constexpr std::array<std::string_view, 5> kRecomputeNames = {"none", "pointwise", "selective", "mlp", "full"};

constexpr std::array<std::string_view, 6> kFp8Names = {"none",    "delayed",   "tensorwise",
                                                       "rowwise", "blockwise", "mxfp8"};

inline std::string to_string(Fp8 recipe) { return std::string(kFp8Names[static_cast<size_t>(recipe)]); }
inline std::string to_string(Optimizer optimizer) {
  return std::string(kOptimizerNames[static_cast<size_t>(optimizer)]);
}
inline std::string to_string(Recompute level) {
  return std::string(kRecomputeNames[static_cast<size_t>(level)]);
}

/// "full in 20 blocks, selective in the rest".
std::string describe_recomputation(const Recipe& recipe);
/// "adamw in mixed precision, 4 micro-batches, recompute full in 32 blocks".
std::string describe(const Recipe& recipe);

}  // namespace dtplan
