#pragma once

#include <CLI/CLI.hpp>

#include "planner/sharding/mesh.h"
#include "planner/step/passes/recipe.h"

namespace dtplan::app {

/// The flags that say which axis holds a pipeline, and how it is cut and scheduled.
class PipelineFlags {
 public:
  std::vector<const CLI::Option*> add_to(CLI::App& command);

  void add_to(RecipeOptions& options) const;
  /// `mesh` with its pipeline's axis set apart. With no flag, that is the axis of `old`'s pipeline, or else
  /// one named pp, unless `old` sharded along that. `old` may be null.
  Mesh apply(const Mesh& mesh, const Mesh* old) const;
  bool forbids_pipeline() const;
  const std::string& axis() const { return axis_; }

 private:
  std::string axis_, schedule_ = "auto", stage_layers_;
  int virtual_stages_ = 0;
};

}  // namespace dtplan::app
