#pragma once

#include <string>
#include <vector>

#include "planner/ir/array.h"
#include "planner/models/model.h"
#include "planner/sharding/sharded_body.h"

namespace dtplan::runtime {

/// Every strategy of one node on `mesh`: each way to shard a dim or take partials, on each axis.
std::vector<Strategy> strategies_of(const Node& node, const Mesh& mesh);

/// "self [S(0)], mat2 [R] -> [S(0)]"
std::string describe_strategy(const Graph& graph, const Node& node, const Strategy& strategy,
                              const Mesh& mesh);

struct StrategyProof {
  int strategies = 0;
  std::string counterexample;  ///< Empty if every strategy gave the unsharded values.
};

/// Executes every strategy of the only node of `graph` on each mesh. Inputs that `given` lacks are seeded.
/// On a mesh with more than `max_a_mesh` strategies, that many are taken, evenly spaced.
StrategyProof prove_strategies(const Graph& graph, const std::vector<Mesh>& meshes, const NamedArrays& given,
                               int max_a_mesh);

}  // namespace dtplan::runtime
