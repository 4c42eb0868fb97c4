#pragma once

#include <vector>

#include "planner/ir/array.h"
#include "planner/sharding/placement.h"

/// Between whole tensors on the host and the ranks' shards.
namespace dtplan::runtime {

/// A copy of one rank's shard. A partial is scattered in unequal parts of both signs, since equal parts hide
/// most wrong rules.
Array scatter_shard(const Array& whole, const Placement& placement, const Mesh& mesh, int rank);

/// The whole tensor from every rank's shard, once for each replica, so that all of them can be checked.
std::vector<Array> assemble(const std::vector<Array>& shards, const Shape& shape, const Placement& placement,
                            const Mesh& mesh);

}  // namespace dtplan::runtime
