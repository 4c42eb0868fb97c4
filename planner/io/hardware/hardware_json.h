#pragma once

#include "planner/cost/hardware/cluster_json.h"
#include "planner/sharding/mesh.h"

namespace dtplan::io {

Mesh mesh_from_json(const Field& field);
Json to_json(const Mesh& mesh);

}  // namespace dtplan::io
