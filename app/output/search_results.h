#pragma once

#include <string>

#include "planner/search/mesh_search.h"

/// What `search` prints.
namespace dtplan::app {

std::string ranking_text(const MeshRanking& ranking);
std::string ranking_json(const MeshRanking& ranking);

}  // namespace dtplan::app
