#include "planner/sharding/mesh.h"

#include <algorithm>

#include "planner/base/limits.h"
#include "planner/base/quantities.h"
#include "planner/base/text.h"

namespace dtplan {
namespace {

MeshAxis axis_of(std::string_view name, std::string_view size, std::string_view typed) {
  const std::optional<int64_t> ranks = parse_count(size);
  if (!ranks)
    throw InputError("'{}' is not a mesh axis; write NAME=SIZE as in dp=4,tp=2, or sizes as in 4x2", typed);
  return {std::string(name), static_cast<int>(std::clamp(*ranks, -limits::kRanks, 2 * limits::kRanks))};
}

/// Without the brackets and the last comma of a Python tuple or list.
std::string_view unbracketed(std::string_view text) {
  text = trim(text);
  if ((text.starts_with('(') && text.ends_with(')')) || (text.starts_with('[') && text.ends_with(']')))
    text = trim(text.substr(1, text.size() - 2));
  if (text.ends_with(',')) text.remove_suffix(1);
  return text;
}

std::vector<MeshAxis> named_axes(std::string_view text) {
  const char sign = text.find('=') == std::string_view::npos ? ':' : '=';
  std::vector<MeshAxis> axes;
  for (const std::string_view part : split(unbracketed(text), ',')) {
    const bool has_several = std::ranges::count(part, sign) > 1;  // "dp=4 tp=2"
    for (const std::string_view axis : has_several ? split(part, ' ') : std::vector{part}) {
      if (axis.empty() && has_several) continue;
      const std::vector<std::string_view> sides = split(axis, sign);
      axes.push_back(sides.size() == 2 ? axis_of(sides[0], sides[1], part) : axis_of("", "", part));
    }
  }
  return axes;
}

/// The axes are named for the jobs that a hand-written layout gives them: dp, then dp,tp, then dp0,dp1,tp.
std::vector<MeshAxis> unnamed_axes(std::string_view text) {
  std::string sizes = lowercase(unbracketed(text));
  for (const std::string_view times : {"x", "*", "\u00d7"}) {
    for (size_t at = sizes.find(times); at != std::string::npos; at = sizes.find(times, at))
      sizes.replace(at, times.size(), ",");
  }
  const std::vector<std::string_view> parts = split(sizes, ',');
  std::vector<MeshAxis> axes;
  for (int axis = 0; axis < count(parts); ++axis) {
    std::string name = count(parts) > 2 ? fmt::format("dp{}", axis) : "dp";
    if (axis > 0 && axis == count(parts) - 1) name = "tp";
    axes.push_back(axis_of(name, parts[axis], text));
  }
  return axes;
}

}  // namespace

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
  const bool has_names = text.find_first_of("=:") != std::string_view::npos;
  return Mesh(has_names ? named_axes(text) : unnamed_axes(text));
}

Mesh Mesh::with_pipeline(std::string_view name) const {
  const auto found = std::ranges::find(axes_, name, &MeshAxis::name);
  if (found == axes_.end())
    throw InputError("mesh {} has no axis '{}'{}", to_string(*this), name,
                     did_you_mean(name, names(~AxisSet{0})));
  Mesh mesh = *this;
  if (found->size == 1) return mesh;
  const auto position = found - axes_.begin();
  mesh.pipeline_ = *found;
  mesh.pipeline_position_ = static_cast<int>(position);
  mesh.pipeline_stride_ = strides_[position];
  if (axis_count() == 1) {
    mesh.axes_[0].size = 1;  // A placement needs an entry.
  } else {
    mesh.axes_.erase(mesh.axes_.begin() + position);
    mesh.strides_.erase(mesh.strides_.begin() + position);
  }
  return mesh;
}

Mesh Mesh::whole() const {
  if (!has_pipeline()) return *this;
  std::vector<MeshAxis> axes = axes_;
  if (axes[0].name == pipeline_.name) axes.clear();
  axes.insert(axes.begin() + pipeline_position_, pipeline_);
  return Mesh(std::move(axes));
}

Mesh Mesh::with_pieces(int pieces) const {
  Mesh mesh = *this;
  for (int& stride : mesh.strides_) stride *= pieces;
  mesh.pipeline_stride_ *= pieces;
  mesh.axes_.push_back({"piece", pieces});
  mesh.strides_.push_back(1);
  return mesh;
}

AxisSet Mesh::in_whole(AxisSet axes) const {
  if (!has_pipeline()) return axes;
  const AxisSet before = axis_bit(pipeline_position_) - 1;
  return (axes & before) | (axes & ~before) << 1;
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
  const Mesh whole = mesh.whole();
  for (const MeshAxis& axis : whole.axes()) parts.push_back(fmt::format("{}={}", axis.name, axis.size));
  return join(parts, ",");
}

}  // namespace dtplan
