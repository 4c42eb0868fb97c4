#pragma once

#include "planner/cost/cluster.h"
#include "planner/io/text/json.h"

namespace dtplan::io {

int rank_count_from(const Field& field);

Cluster cluster_from_json(const Field& field);
/// A cluster that has every figure, and so needs no preset.
Cluster whole_cluster_from_json(const Field& field);
Json to_json(const Cluster& cluster);

/// These change what the file gives, and leave the rest.
void read_level(const Field& field, NetworkLevel& level);
/// A framework's file also has the host's times.
void read_framework(const Field& field, Cluster& cluster);

}  // namespace dtplan::io
