#pragma once

#include "planner/search/mesh_search.h"
#include "planner/trainers/layout.h"

namespace dtplan {

/// A best-first search over what the trainer can run on so many GPUs, or on one mesh: degrees, sharding,
/// recomputation, micro-batches, schedule and stages. `options` are from for_trainer(), and hold the search
/// to what they give. Layouts are planned in the order of PipelineRecipes' estimates, while one may win and
/// there is work to spend. Throws a Rejection if none fits.
MeshRanking search_layouts(Model model, Trainer trainer, const PlanOptions& options,
                           const MeshSearchOptions& search, const std::optional<Mesh>& mesh = {});

/// `options` for the free search of the same job, with the same kernels.
PlanOptions without_trainers_limits(PlanOptions options);

}  // namespace dtplan
