#pragma once

#include "planner/models/model.h"
#include "planner/step/passes/recipe.h"

namespace dtplan {

/// How a step's graph lies in a pipeline. Each tensor is in one stage, and only a dtplan.send op, which runs
/// in the stage of its operand, makes one in another. The nodes are in the flow_order() of their segments.
struct Stages {
  Timetable timetable;
  std::vector<int> segment_of_node{};
  std::vector<int> stage_of_tensor{};
  /// An input that several stages read has a copy in each, and so has its gradient or update. Copies come
  /// after the others. These give the index of the original, or the entry's own.
  std::vector<int> original_input{}, original_output{};

  int rank_of_tensor(TensorId tensor) const { return timetable.rank_of[stage_of_tensor[tensor]]; }
};

/// Cuts a step into the stages of `pipeline`, and returns the model that has their sends and copies.
///
/// A forward op is in the stage of its origin. A backward op goes to the latest stage that has its saved
/// tensors and weights, and is no later than any that made its gradients. Views, recomputed ops and cheap
/// ones that read no activation, such as masks and casts of weights, are repeated in each stage that reads
/// them. The weight-gradient pass is every backward op that no send waits for. A tied weight's gradient is
/// summed over micro-batches in each of its stages, which exchange their sums once, and each update its copy.
Model with_stages(const Model& model, const Pipeline& pipeline, Stages& stages);

}  // namespace dtplan
