#pragma once

#include <optional>
#include <vector>

#include "planner/base/hash.h"
#include "planner/ir/reduction.h"
#include "planner/ir/tensor_type.h"
#include "planner/sharding/mesh.h"

namespace dtplan {

/// A part of a dim that can be split: element i lies at position (i % period) / unit of it.
/// In a dim that was flattened from [B, S], B is {B * S, S} and S is {S, 1}.
struct SubDim {
  int dim = 0;
  int64_t period = 1;
  int64_t unit = 1;

  static SubDim whole(const Shape& shape, int dim) { return {dim, shape[dim], 1}; }
  int64_t size() const { return period / unit; }
  bool operator==(const SubDim&) const = default;
};

inline bool overlaps(const SubDim& a, const SubDim& b) {
  return a.dim == b.dim && a.unit % b.period != 0 && b.unit % a.period != 0;
}

/// How a tensor lies along one mesh axis.
struct AxisPlacement {
  /// With `single`, only the ranks at one coordinate hold it, and the others take no part.
  enum Kind : uint8_t { replicate, shard, partial, single };
  Kind kind = replicate;
  SubDim sub_dim{};       ///< For `shard`.
  Reduction reduction{};  ///< For `partial`.
  int coordinate = 0;     ///< For `single`.

  static AxisPlacement only_at(int coordinate) { return {single, {}, {}, coordinate}; }
  static AxisPlacement sharded(SubDim sub_dim) { return {shard, sub_dim, {}}; }
  static AxisPlacement pending(Reduction reduction) { return {partial, {}, reduction}; }
  bool is_replicate() const { return kind == replicate; }
  bool is_shard() const { return kind == shard; }
  bool is_single() const { return kind == single; }
  bool is_partial() const { return kind == partial; }

  uint64_t hash() const {
    const uint64_t tags = (kind << 16) | (reduction.kind << 8) | (sub_dim.dim + coordinate);
    return mix(mix(tags, sub_dim.period), sub_dim.unit);
  }
  bool operator==(const AxisPlacement&) const = default;
};

/// One entry for each mesh axis, as DTensor's placements. Axes on the same sub-dim nest in mesh order, each
/// splitting as torch.chunk does. Partials are reduced from the last axis to the first.
using Placement = std::vector<AxisPlacement>;

/// The one form that equal layouts share, or nothing if two axes cut across each other.
/// An axis that splits evenly gets a sub-dim of exactly its own size, whatever it was nested in.
/// That is what lets a sharding pass through a reshape, and be compared with ==.
/// Axes of size 1, and shards of empty dims, become replicated. Everything past the readers uses this form.
std::optional<Placement> canonical(Placement placement, const Mesh& mesh);

/// The same layout said with whole dims alone, if R, S(d) and P(op) can say it.
std::optional<Placement> as_plain(const Placement& placement, const Shape& shape, const Mesh& mesh);

/// The shape of one rank's shard. Rank 0's is the largest.
Shape local_shape(const Shape& shape, const Placement& placement, const Mesh& mesh, int rank = 0);
/// Those of the fullest rank. Of a ragged tensor, only the rows that it is expected to get count.
int64_t local_bytes(const TensorType& type, const Placement& placement, const Mesh& mesh);

/// Whether ranks along this axis hold different experts' rows of a ragged tensor.
inline bool splits_experts(const AxisPlacement& entry, const Ragged& ragged) {
  return entry.is_shard() && entry.sub_dim.dim == 0 && entry.sub_dim.unit < ragged.experts;
}
/// The share of its shard's rows that the fullest rank is expected to get.
double routed_share(const Ragged& ragged, const Placement& placement);

/// A stretch of consecutive indices.
struct Run {
  int64_t begin, size;
};

/// The global indices that `rank` holds along `dim`, ascending. That is their order in its shard too.
std::vector<Run> held_runs(const Shape& shape, int dim, const Placement& placement, const Mesh& mesh,
                           int rank);
/// How many indices are in both lists.
int64_t shared_length(const std::vector<Run>& a, const std::vector<Run>& b);

/// False if the tensor is on a submesh that `rank` is not in.
bool takes_part(const Placement& placement, const Mesh& mesh, int rank);

AxisSet axes_of_kind(const Placement& placement, AxisPlacement::Kind kind);

}  // namespace dtplan
