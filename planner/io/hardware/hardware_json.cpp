#include "planner/io/hardware/hardware_json.h"

namespace dtplan::io {

Mesh mesh_from_json(const Field& field) {
  field.expect_format("dtplan.mesh/1");
  field.allow_only({"format", "axes"});
  std::vector<MeshAxis> axes;
  for (const Field& axis : field["axes"].items()) {
    axis.allow_only({"name", "size"});
    axes.push_back({axis["name"].text(), rank_count_from(axis["size"])});
  }
  return field["axes"].blame([&] { return Mesh(std::move(axes)); });
}

Json to_json(const Mesh& mesh) {
  Json axes = Json::array();
  const Mesh whole = mesh.whole();
  for (const MeshAxis& axis : whole.axes()) axes.push_back({{"name", axis.name}, {"size", axis.size}});
  return {{"axes", axes}};
}

}  // namespace dtplan::io
