#pragma once

#include <string>

#include "planner/io/text/json.h"
#include "planner/search/mesh_search.h"

/// What `search` prints.
namespace dtplan::app {

/// The layout of a trainer's settings. It has a plan if it fits.
struct GivenLayout {
  Mesh mesh;
  std::optional<PlannedProgram> planned{};
  std::optional<RankedMesh> ranked{};
  int64_t least_bytes = 0;
};

std::string ranking_text(const MeshRanking& ranking, const std::optional<GivenLayout>& given = {});
std::string ranking_json(const MeshRanking& ranking, const std::optional<GivenLayout>& given = {},
                         const io::Json& free = {});

}  // namespace dtplan::app
