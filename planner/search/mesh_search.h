#pragma once

#include <vector>

#include "planner/plan/throughput.h"
#include "planner/search/planner.h"

namespace dtplan {

struct MeshSearchOptions {
  int gpus = 1;
  int max_axes = 5;                  ///< With the pipeline's.
  std::string pipeline_axis = "pp";  ///< Empty for no pipelines.
  bool traces_memory = true;         ///< Whether to plan the best mesh again in less memory.
};

struct RankedMesh {
  Mesh mesh;
  Recipe recipe;
  Summary summary;
  Throughput rates;
  std::optional<int64_t> memory_limit;
  std::string strategy{};  ///< Where the meshes differ in it.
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
  double estimate = 0;  ///< Of a trainer's best, before it was planned.
};

/// A best-first search over meshes; see MeshShapes. On more than one node they are planned in the order of
/// PipelineRecipes' estimates, while one may win and there is work to spend. The best then has an axis
/// divided, for as long as that gains. Only the leaders are refined. Axes are named for what their plans do
/// with them. Throws a Rejection if the model fits on none.
MeshRanking search_meshes(Model model, const PlanOptions& options, const MeshSearchOptions& search);

struct MeshEstimate {
  Mesh mesh;
  Nanoseconds step_time;
};
/// The mesh that search_meshes() would plan first, without planning it. Nothing if none is estimated to fit.
std::optional<MeshEstimate> estimate_best_mesh(Model model, const PlanOptions& options,
                                               const MeshSearchOptions& search);

}  // namespace dtplan
