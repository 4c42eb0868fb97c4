#pragma once

#include <vector>

#include "planner/plan/throughput.h"
#include "planner/search/planner.h"

namespace dtplan {

struct MeshSearchOptions {
  int gpus = 1;
  int max_axes = 3;
  std::string pipeline_axis = "pp";  ///< Empty for no pipelines.
  bool traces_memory = true;         ///< Whether to plan the best mesh again in less memory.
};

struct RankedMesh {
  Mesh mesh;
  Recipe recipe;
  Summary summary;
  Throughput rates;
  std::optional<int64_t> memory_limit;
};

struct MeshRanking {
  struct Dismissed {
    Mesh mesh;
    std::string reason;
  };
  PlannedProgram best;
  std::vector<RankedMesh> meshes;  ///< The fastest first.
  std::vector<RankedMesh> leaner;  ///< The best mesh, under smaller limits.
  std::vector<Dismissed> dismissed;
};

/// A beam search over meshes. Screens each ordered factorisation of the number of GPUs into one or two axes,
/// and then the finer meshes that could still beat the best of those. A mesh is pruned if its compute alone
/// takes longer than the best step so far, and only the leaders are refined. On more than one node, meshes
/// with a pipeline are ranked by PipelineRecipes' estimates, and the first two are planned if they may win.
/// Throws a Rejection if the model fits on none.
MeshRanking search_meshes(Model model, const PlanOptions& options, const MeshSearchOptions& search);

}  // namespace dtplan
