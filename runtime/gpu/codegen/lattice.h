#pragma once

#include <optional>
#include <vector>

#include "planner/sharding/placement.h"
#include "runtime/host/region.h"

namespace dtplan::runtime::gpu {

/// The numbers start + i * strides[0] + j * strides[1] + ..., for (i, j, ...) below `counts`, in order.
/// A shard's indices along a dim are one, and so are the offsets of a strided tensor's elements.
struct Lattice {
  int64_t start = 0;
  Shape counts, strides;

  int64_t size() const { return element_count(counts); }
};

/// Nothing if the numbers do not rise in such a pattern.
std::optional<Lattice> as_lattice(const std::vector<int64_t>& numbers);

/// The global indices that a rank holds along `dim`.
Lattice held_indices(const Region& region, int dim);

/// Some elements of a shard, and where they go when the part that they are of is packed row-major.
struct Patch {
  Shape counts;
  int64_t shard_offset = 0, packed_offset = 0;
  Shape shard_strides, packed_strides;
};

/// The elements of `mine` that `other` holds too. It is one patch, unless uneven shards cut across each
/// other.
struct Overlap {
  Shape shape;
  std::vector<Patch> patches;
};
/// `strides` are those of the shard of `mine`.
Overlap overlap_of(const Region& mine, const Shape& strides, const Region& other);

}  // namespace dtplan::runtime::gpu
