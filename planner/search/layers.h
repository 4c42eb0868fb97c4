#pragma once

#include "planner/cost/cluster.h"
#include "planner/step/training_step.h"

namespace dtplan {

/// Where a pipeline may cut the forward pass: the first node of the user's graph in each layer. Layer 0 is
/// what comes before the others, such as an embedding. The rest are the repeated blocks and then the head, or
/// if `is_fine`, each begins with one heavy op.
std::vector<int> layer_starts(const Model& model, bool is_fine);

/// What a layer takes on one GPU for the whole batch. Times are in nanoseconds, and sizes in bytes.
struct LayerSize {
  /// Weights, and what goes with them.
  struct State {
    double weights = 0, gradients = 0, optimizer = 0;
  };
  std::array<double, 3> compute{}, ops{};  ///< By Pass, but for the update.
  State dense, experts;
  double saved = 0;      ///< From its forward pass for its backward pass.
  double deferred = 0;   ///< From its backward pass for its weights' gradients, recomputed tensors too.
  double transient = 0;  ///< The most that it holds beside that.
  double sent = 0;       ///< To later layers.
  int matmuls = 0;       ///< Of weights, in its forward pass.
  std::optional<TensorType> routed;  ///< The rows that it dispatches to experts.
};

/// `step` has one micro-batch, a stage for each layer, and a split backward pass.
std::vector<LayerSize> layer_sizes(const TrainingStep& step, const Cluster& cluster);

}  // namespace dtplan
