#pragma once

#include "planner/models/model.h"
#include "planner/step/passes/recipe.h"
#include "planner/step/passes/stages.h"

namespace dtplan {

enum class TensorRole : uint8_t {
  activation,
  parameter,
  /// A parameter's gradient that is complete: only the optimizer or the caller still needs it.
  gradient,
  optimizer_state,
  updated_parameter,
};

/// The graph that runs, which is the user's with a recipe applied, and what every later phase needs to know
/// of it. It is the same on any mesh and never changes, so plans and searches share one through a StepPtr.
struct TrainingStep {
  /// The user's model, with each node's phase and origin marked.
  std::shared_ptr<const Model> source;
  /// That after raise_experts(); null if it has no experts to raise.
  std::shared_ptr<const Model> routed;
  Recipe recipe;
  /// `source` itself under a plain recipe. Its inputs begin with the source's.
  std::shared_ptr<const Model> model;

  /// These are by tensor. A view has the entry of its root, the tensor that owns its storage.
  std::vector<TensorId> roots;
  std::vector<TensorRole> roles;
  /// Whether resharding it can overlap with compute. A weight is there before it is needed, and a gradient is
  /// not needed until the step ends; but nothing hides those of the first layer.
  std::vector<bool> is_background;

  /// The number of collectives on weights or gradients that the objective assumes to share one bucket, and so
  /// one latency.
  int typical_bucket;

  std::optional<Stages> stages{};  ///< If the recipe has a pipeline.

  /// See Stages::original_input.
  int original_input(int input) const { return stages ? stages->original_input[input] : input; }
  int original_output(int output) const { return stages ? stages->original_output[output] : output; }

  const Graph& graph() const { return model->graph; }
};
using StepPtr = std::shared_ptr<const TrainingStep>;

/// Throws if the recipe does not suit the graph.
StepPtr make_step(Model source, const Recipe& recipe = {});
/// The same source under another recipe.
StepPtr with_recipe(const StepPtr& step, const Recipe& recipe);

/// Whether the output is an optimizer's new value for an input, and so takes that input's storage.
bool replaces_input(const Graph& graph, const GraphOutput& output);

}  // namespace dtplan
