#pragma once

#include "planner/plan/program.h"

/// What XLA can be made to do. It gets a program's own ops with the layouts of their operands and results,
/// and its partitioner writes the shards' code and the collectives.
namespace dtplan {

/// False for a split that has no annotation, or for which the partitioner would move more than the plan says.
bool xla_can_split(const Body& body, const Split& split);

bool has_even_shards(const Placement& placement, const Mesh& mesh);

/// Throws a Rejection that names what XLA cannot be told.
void check_xla_can_run(const Program& program);

}  // namespace dtplan
