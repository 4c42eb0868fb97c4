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
  /// The global index of each local one.
  Indices indices(int dim) const {
    Indices result;
    for (const Run& run : held_runs(whole, dim, placement, mesh, rank)) {
      for (int64_t index = run.begin; index < run.begin + run.size; ++index) result.push_back(index);
    }
    return result;
  }
  Region on_rank(int other) const { return {whole, placement, mesh, other}; }
};

}  // namespace dtplan::runtime
