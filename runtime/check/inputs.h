#pragma once

#include <vector>

#include "planner/ir/array.h"
#include "planner/plan/plan.h"

namespace dtplan::runtime {

/// A seeded input's elements are uniform between these, rounded down if they are integers.
struct Seeding {
  double low, high;
  uint64_t stream;
};
std::vector<Seeding> input_seedings(const ShardedStep& sharded);

/// The values for a run, parallel to the graph's inputs; one that nothing reads is left unallocated.
/// Each comes from `given` (by name or dotted path), else from `weights` (by path), else from `seed`.
/// If anything is given, every batch input must be. Seeded integers stay within the tables that they index.
std::vector<Array> gather_inputs(const ShardedStep& sharded, const NamedArrays& given,
                                 const NamedArrays& weights, uint64_t seed);

}  // namespace dtplan::runtime
