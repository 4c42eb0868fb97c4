#pragma once

#include <vector>

#include "planner/sharding/sharded_body.h"
#include "runtime/backend.h"

namespace dtplan::runtime {

/// Runs the equations of one op's body on one rank, with the collectives between them. `seed` and `node` pick
/// the random stream.
std::vector<Array> run_body(const Body& body, const ShardedBody& sharded, std::vector<Array> operands,
                            const Mesh& mesh, int rank, Backend& backend, uint64_t seed = 0, int node = 0);

/// The same, but it takes this rank's arrays for whole tensors.
std::vector<Array> run_locally(const Body& body, std::vector<Array> operands, const Mesh& mesh, int rank,
                               Backend& backend, uint64_t seed = 0, int node = 0);

}  // namespace dtplan::runtime
