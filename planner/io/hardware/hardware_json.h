#pragma once

#include "planner/cost/cluster.h"
#include "planner/io/text/json.h"
#include "planner/sharding/mesh.h"

namespace dtplan::io {

Mesh mesh_from_json(const Field& field);
Json to_json(const Mesh& mesh);

Cluster cluster_from_json(const Field& field);
Json to_json(const Cluster& cluster);

}  // namespace dtplan::io
