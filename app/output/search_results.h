#pragma once

#include <string>

#include "planner/search/mesh_search.h"

/// What `search` prints.
namespace dtplan::io {

std::string ranking_text(const MeshRanking& ranking);
std::string ranking_json(const MeshRanking& ranking);

}  // namespace dtplan::io
