#pragma once

#include <string>
#include <vector>

#include "planner/plan/program.h"
#include "runtime/comm/bootstrap.h"

/// Which machines the ranks are on, beside those that the plan was priced for.
namespace dtplan::runtime {

/// A collective: each rank's node, counted from 0. A node's ranks are consecutive, and `local_rank` is this
/// one's place among them. Host names would not do, since containers on different nodes may share one.
std::vector<int> nodes_of_ranks(Bootstrap& ranks, int local_rank);

/// How many nodes the plan's ranks fill in its cluster.
int planned_nodes(const Program& program);

/// Empty unless ranks that share a node in the plan are on different ones, so that collectives which were
/// priced on NVLink would cross the network.
std::string split_node_complaint(const Program& program, const std::vector<int>& nodes);

}  // namespace dtplan::runtime
