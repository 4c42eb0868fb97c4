#pragma once

#include "planner/search/mesh_search.h"
#include "planner/search/presets/presets.h"
#include "planner/search/step_catalog.h"
#include "planner/search/step_planner.h"

namespace dtplan {

/// The meshes that `search` looks at. Their axes are named for what they are meant to do.
class MeshShapes {
 public:
  /// The arguments must outlive this.
  MeshShapes(StepCatalog& steps, const PlanOptions& options, const MeshSearchOptions& search);

  /// Each ordered factorisation into one or two axes, or into as many as a preset needs. Those whose inner
  /// axis is nearest to a node come first, as the likeliest to win.
  std::vector<Mesh> plain() const;
  /// The pipeline is outermost, since it sends the least. Inside it is a data axis, and perhaps one for
  /// tensors or for experts.
  std::vector<Mesh> pipelined() const;
  /// `mesh` with one axis divided in two, where a micro-batch has so many samples.
  std::vector<Mesh> finer(const Mesh& mesh, int64_t samples) const;

 private:
  Mesh mesh_of(const std::vector<int>& sizes, int pipeline_size = 1) const;

  StepCatalog& steps_;
  const PlanOptions& options_;
  const MeshSearchOptions& search_;
  const Preset* preset_;
  int domain_;  ///< The GPUs that the fastest network joins.
  int experts_;
};

/// The planner's mesh, with each axis named for what it does to most of the forward pass's matmuls: ep if it
/// splits the experts, else tp if it splits the weights, else cp if it splits each sample, else dp. A second
/// axis of one kind ends in 2.
Mesh named_by_roles(const StepPlanner& planner);

}  // namespace dtplan
