#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "planner/base/units.h"
#include "planner/cost/cluster.h"
#include "planner/sharding/move.h"
#include "planner/sharding/sharded_body.h"
#include "planner/step/training_step.h"

namespace dtplan {

/// One line of a plan. It names an operand by tensor and placement, and means the latest one made.
struct Instruction {
  struct Op {
    int node;
    Strategy strategy;
    bool is_view = false;  ///< It takes no time, and its results share its input's storage.
  };
  struct Redistribution {
    TensorId tensor;
    Placement from, to;
    Move move;
  };
  struct Output {
    int index;
  };

  using Action = std::variant<Op, Redistribution, Output>;

  Action action;
  Nanoseconds time = 0;
  int64_t comm_bytes = 0;
  int ring = 0;  ///< If it begins a Ring, how many instructions that has.

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&action);
  }
};

/// Buffers are what moves make: gathered weights, and tensors on their way to another placement.
enum class MemoryKind : uint8_t { parameters, gradients, optimizer_state, activations, buffers };
constexpr std::array<std::string_view, 5> kMemoryKindNames = {"parameters", "gradients", "optimizer_state",
                                                              "activations", "buffers"};
/// Bytes by MemoryKind.
using MemoryParts = std::array<int64_t, kMemoryKindNames.size()>;

/// What a GPU holds beside the step's live tensors; see device_memory.h.
enum class Overhead : uint8_t { optimizer_state, workspaces, allocator_waste, nccl, cuda_context };
constexpr std::array<std::string_view, 5> kOverheadNames = {"optimizer_state", "workspaces",
                                                            "allocator_waste", "nccl", "cuda_context"};
/// Bytes by Overhead.
using Overheads = std::array<int64_t, kOverheadNames.size()>;

/// Bytes are per rank: memory on the fullest, and traffic as the mean that a rank receives. In a pipeline,
/// compute and communication are means too, and the objective is the sum over its ranks.
struct Summary {
  Nanoseconds step_time = 0;    ///< Of the simulated Timeline.
  Nanoseconds objective = 0;    ///< What the search adds up; see ShardedStep::background_weight.
  Nanoseconds lower_bound = 0;  ///< On the objective.
  Nanoseconds compute = 0;
  Nanoseconds comm = 0;
  int64_t comm_bytes = 0;
  int64_t collectives = 0;
  int64_t peak_memory_bytes = 0;
  int64_t fallback_ops = 0;
  MemoryParts memory{};  ///< At the peak.
  Overheads overheads{};
  /// How long ranks wait for other stages: the least busy, and the mean.
  Nanoseconds bubble = 0, mean_bubble = 0;
  Nanoseconds step_floor = 0;  ///< See step_floor().

  int64_t overhead(Overhead kind) const { return overheads[static_cast<size_t>(kind)]; }
  /// What a memory limit counts: the peak, and the state of an optimizer that runs after the step.
  int64_t tensor_bytes() const { return checked_add(peak_memory_bytes, overhead(Overhead::optimizer_state)); }
  /// All that the fullest GPU holds.
  int64_t device_memory_bytes() const;
  /// What communication adds to the step, after overlap.
  Nanoseconds exposed_comm() const { return step_time - compute - mean_bubble; }
  bool operator==(const Summary&) const = default;
};

/// AdamW's state, where the optimizer is the user's and runs after the step. It lies as its parameter does.
struct OutsideState {
  bool is_mixed = true;    ///< A 16-bit parameter has float32 moments and master weights.
  AxisSet split_axes = 0;  ///< Those that split it though they replicate the parameter, as in ZeRO-1.

  bool operator==(const OutsideState&) const = default;
};

constexpr int kUsualBucketLatencies = 5, kMaxBucketLatencies = 1000;

/// A training step on a mesh: what a Plan and its Program have in common.
struct ShardedStep {
  StepPtr step;
  Mesh mesh;
  Cluster cluster;
  /// The share of its time at which the objective counts a move that can overlap with compute.
  double background_weight = 1;
  std::optional<OutsideState> outside_state{};
  std::vector<Placement> inputs{};   ///< Parallel to the graph's inputs.
  std::vector<Placement> outputs{};  ///< Parallel to the graph's outputs.
  /// A bucket of collectives grows until it takes this many times its latency.
  int bucket_latencies = kUsualBucketLatencies;
  /// Overlaps across micro-batches; see microbatches.h.
  bool holds_weights = false, pairs_microbatches = false;

  const Model& model() const { return *step->model; }
  const Graph& graph() const { return step->graph(); }
  const Recipe& recipe() const { return step->recipe; }
  /// The model that the user gave.
  const Model& source_model() const { return *step->source; }

  PlacementText text(TensorId tensor, const Placement& placement) const;
  /// These give a pin back as it was written, though an axis of size 1 makes S(0) the same as R.
  PlacementText input_text(int input) const;
  PlacementText output_text(int output) const;
};

/// The planner's answer, as a plan file holds it. Its prices are claims, which verify() checks.
struct Plan : ShardedStep {
  std::vector<Instruction> instructions{};
  Summary summary{};

  std::optional<int64_t> memory_limit{};  ///< On Summary::tensor_bytes().
  bool fits_gpu = false;                  ///< The limit is what the GPU has left after this plan's overheads.
  std::string strategy{};
  uint64_t seed = 0;
  bool is_explicit = false;   ///< Only the graph's own redistribute ops communicate.
  bool is_narrowed = false;   ///< See PlacementOptions::is_narrowed().
  bool is_cut_short = false;  ///< A time limit or a signal ended the search early.
};

}  // namespace dtplan
