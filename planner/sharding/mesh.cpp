#include "planner/sharding/mesh.h"

#include <algorithm>

#include "planner/base/limits.h"
#include "planner/base/text.h"

namespace dtplan {

Mesh::Mesh(std::vector<MeshAxis> axes) : axes_(std::move(axes)), strides_(axes_.size()) {
  if (axes_.empty() || axis_count() > limits::kMeshRank) {
    throw InputError("the mesh has {} axes; give it 1 to {}", axes_.size(), limits::kMeshRank);
  }
  int64_t ranks = 1;
  for (int axis = axis_count() - 1; axis >= 0; --axis) {
    const MeshAxis& current = axes_[axis];
    if (current.name.empty()) throw InputError("mesh axis {} has no name; give it one, such as dp", axis);
    if (std::ranges::count(axes_, current.name, &MeshAxis::name) > 1) {
      throw InputError("two mesh axes are named '{}'; rename one", current.name);
    }
    if (current.size < 1) {
      throw InputError("mesh axis '{}' has size {}; give it 1 or more", current.name, current.size);
    }
    strides_[axis] = static_cast<int>(ranks);
    ranks *= current.size;
    if (ranks > limits::kRanks)
      throw InputError("the mesh has more than {} ranks, the limit", limits::kRanks);
  }
}

Mesh Mesh::parse(std::string_view text) {
  std::vector<MeshAxis> axes;
  for (const std::string_view part : split(text, ',')) {
    const std::vector<std::string_view> sides = split(part, '=');
    const std::optional<int64_t> size = sides.size() == 2 ? parse_integer(sides[1]) : std::nullopt;
    if (!size) throw InputError("'{}' is not a mesh axis; write NAME=SIZE, as in dp=4,tp=2", part);
    axes.push_back(
        {std::string(sides[0]), static_cast<int>(std::clamp(*size, -limits::kRanks, 2 * limits::kRanks))});
  }
  return Mesh(std::move(axes));
}

int Mesh::group_size(AxisSet axes) const {
  int ranks = 1;
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (has_axis(axes, axis)) ranks *= size(axis);
  }
  return ranks;
}

std::vector<int> Mesh::group(int rank, AxisSet axes) const {
  std::vector<int> members = {rank};
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (!has_axis(axes, axis)) continue;
    std::vector<int> widened;
    for (const int member : members) {
      for (int position = 0; position < size(axis); ++position) {
        widened.push_back(member + (position - coordinate(member, axis)) * strides_[axis]);
      }
    }
    members = std::move(widened);
  }
  return members;
}

int Mesh::group_leader(int rank, AxisSet axes) const {
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (has_axis(axes, axis)) rank -= coordinate(rank, axis) * strides_[axis];
  }
  return rank;
}

std::vector<std::string> Mesh::names(AxisSet axes) const {
  std::vector<std::string> result;
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (has_axis(axes, axis)) result.push_back(axes_[axis].name);
  }
  return result;
}

std::string to_string(const Mesh& mesh) {
  std::vector<std::string> parts;
  for (const MeshAxis& axis : mesh.axes()) parts.push_back(fmt::format("{}={}", axis.name, axis.size));
  return join(parts, ",");
}

}  // namespace dtplan
