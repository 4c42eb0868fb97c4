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
class Mesh {
 public:
  /// Throws unless the axes have distinct names and positive sizes, within the limits.
  explicit Mesh(std::vector<MeshAxis> axes);
  /// Reads "dp=4,tp=2".
  static Mesh parse(std::string_view text);

  const std::vector<MeshAxis>& axes() const { return axes_; }
  int axis_count() const { return count(axes_); }
  int size(int axis) const { return axes_[axis].size; }
  int rank_count() const { return group_size(~AxisSet{0}); }
  int coordinate(int rank, int axis) const { return rank / strides_[axis] % size(axis); }

  int group_size(AxisSet axes) const;
  /// The ranks that differ from `rank` only along `axes`, ascending.
  std::vector<int> group(int rank, AxisSet axes) const;
  /// The first rank of that group.
  int group_leader(int rank, AxisSet axes) const;
  std::vector<std::string> names(AxisSet axes) const;

  bool operator==(const Mesh&) const = default;

 private:
  std::vector<MeshAxis> axes_;
  std::vector<int> strides_;
};

std::string to_string(const Mesh& mesh);

}  // namespace dtplan
