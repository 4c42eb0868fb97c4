#pragma once

#include <vector>

#include "planner/sharding/placement.h"

namespace dtplan::runtime {

using Indices = std::vector<int64_t>;

/// The part of a tensor that one rank holds. It refers to its shape and placement, and does not own them.
struct Region {
  const Shape& whole;
  const Placement& placement;
  const Mesh& mesh;
  int rank;

  Shape shape() const { return local_shape(whole, placement, mesh, rank); }
  std::vector<Run> runs(int dim) const { return held_runs(whole, dim, placement, mesh, rank); }
  /// The global index of each local one.
  Indices indices(int dim) const {
    Indices result;
    for (const Run& run : runs(dim)) {
      for (int64_t index = run.begin; index < run.begin + run.size; ++index) result.push_back(index);
    }
    return result;
  }
  /// Where a slice from global index `start` begins in the shard. A sharded dim is sliced only at whole
  /// periods, so that is after the indices held below it.
  int64_t slice_start(int dim, int64_t start) const { return shared_length(runs(dim), {{0, start}}); }
  Region on_rank(int other) const { return {whole, placement, mesh, other}; }
};

}  // namespace dtplan::runtime
