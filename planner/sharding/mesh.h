#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "planner/base/arithmetic.h"

namespace dtplan {

/// Bit i stands for mesh axis i.
using AxisSet = uint32_t;
constexpr AxisSet axis_bit(int axis) { return AxisSet{1} << axis; }
constexpr bool has_axis(AxisSet axes, int axis) { return (axes & axis_bit(axis)) != 0; }

struct MeshAxis {
  std::string name;
  int size = 1;
  bool operator==(const MeshAxis&) const = default;
};

/// Ranks are numbered row-major, so neighbours along the last axis are neighbours in the cluster.
/// One axis may be set apart to hold a pipeline's stages. Nothing is sharded along it, so it is not among
/// axes(), and placements have no entry for it; but ranks keep the numbers that they have in the whole mesh.
class Mesh {
 public:
  /// Throws unless the axes have distinct names and positive sizes, within the limits.
  explicit Mesh(std::vector<MeshAxis> axes);
  /// Reads "dp=4,tp=2".
  static Mesh parse(std::string_view text);

  const std::vector<MeshAxis>& axes() const { return axes_; }
  int axis_count() const { return count(axes_); }
  int size(int axis) const { return axes_[axis].size; }
  int stride(int axis) const { return strides_[axis]; }
  /// Those that run one stage.
  int rank_count() const { return group_size(~AxisSet{0}); }
  int gpu_count() const { return rank_count() * pipeline_size(); }
  int coordinate(int rank, int axis) const { return rank / strides_[axis] % size(axis); }

  int group_size(AxisSet axes) const;
  /// The ranks that differ from `rank` only along `axes`, ascending.
  std::vector<int> group(int rank, AxisSet axes) const;
  /// The first rank of that group.
  int group_leader(int rank, AxisSet axes) const;
  std::vector<std::string> names(AxisSet axes) const;

  /// Sets the named axis apart, unless its size is 1. Throws if there is none.
  Mesh with_pipeline(std::string_view name) const;
  /// With that axis among the others again.
  Mesh whole() const;
  /// With one more axis, innermost, whose places a rank goes through in turn. Piece p of rank r is then
  /// rank r * pieces + p.
  Mesh with_pieces(int pieces) const;
  /// The same axes, as whole() numbers them.
  AxisSet in_whole(AxisSet axes) const;
  bool has_pipeline() const { return pipeline_.size > 1; }
  const MeshAxis& pipeline_axis() const { return pipeline_; }
  int pipeline_size() const { return pipeline_.size; }
  int pipeline_position() const { return pipeline_position_; }  ///< In whole().
  int pipeline_rank(int rank) const { return rank / pipeline_stride_ % pipeline_.size; }
  /// The rank that is to the pipeline's rank `other` what `rank` is to its own.
  int counterpart(int rank, int other) const {
    return rank + (other - pipeline_rank(rank)) * pipeline_stride_;
  }

  bool operator==(const Mesh&) const = default;

 private:
  MeshAxis pipeline_;
  int pipeline_position_ = 0, pipeline_stride_ = 1;
  std::vector<MeshAxis> axes_;
  std::vector<int> strides_;
};

std::string to_string(const Mesh& mesh);

}  // namespace dtplan
