#include "planner/compare/carrier.h"

#include <algorithm>

namespace dtplan {

Carrier::Carrier(const Plan& old, const Graph& graph, const Mesh& mesh)
    : old_(old), graph_(graph), mesh_(mesh) {
  const std::vector<MeshAxis>& olds = old.mesh.axes();
  for (const MeshAxis& axis : mesh.axes()) {
    const auto found = std::ranges::find(olds, axis.name, &MeshAxis::name);
    old_axes_.push_back(found == olds.end() ? kNone : static_cast<int>(found - olds.begin()));
  }
  const bool is_renamed =
      std::ranges::count(old_axes_, kNone) == count(old_axes_) && olds.size() == old_axes_.size();
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    int& partner = old_axes_[axis];
    if (is_renamed) partner = axis;
    if (partner != kNone && olds[partner].size == 1 && mesh.size(axis) > 1) partner = kNone;
  }
}

std::optional<Placement> Carrier::carried(TensorId old_tensor, const Placement& placement,
                                          TensorId tensor) const {
  const Shape& old_shape = old_.graph().tensors[old_tensor].type.shape;
  const Shape& shape = graph_.tensors[tensor].type.shape;
  if (old_shape == shape && old_.mesh == mesh_) return placement;
  if (old_shape.size() != shape.size() || std::ranges::count(old_axes_, kNone) > 0) return std::nullopt;
  const std::optional<Placement> plain = as_plain(placement, old_shape, old_.mesh);
  Placement result;
  for (int axis = 0; axis < mesh_.axis_count(); ++axis) {
    AxisPlacement& entry = result.emplace_back((plain ? *plain : placement)[old_axes_[axis]]);
    const bool has_same_size = mesh_.size(axis) == old_.mesh.size(old_axes_[axis]);
    if (entry.is_single() && entry.coordinate >= mesh_.size(axis)) return std::nullopt;
    if (!entry.is_shard()) continue;
    if (plain) {
      entry.sub_dim = SubDim::whole(shape, entry.sub_dim.dim);
    } else if (!has_same_size || shape[entry.sub_dim.dim] != old_shape[entry.sub_dim.dim]) {
      return std::nullopt;
    }
  }
  return canonical(std::move(result), mesh_);
}

bool Carrier::resembles(const Placement& old_placement, const Placement& placement) const {
  for (int axis = 0; axis < mesh_.axis_count(); ++axis) {
    if (old_axes_[axis] == kNone || mesh_.size(axis) == 1) continue;
    const AxisPlacement& was = old_placement[old_axes_[axis]];
    const AxisPlacement& is = placement[axis];
    if (was.is_shard() && is.is_shard() ? was.sub_dim.dim != is.sub_dim.dim : was != is) return false;
  }
  return true;
}

}  // namespace dtplan
