#include "planner/io/hardware_json.h"

#include "planner/base/limits.h"

namespace dtplan::io {
namespace {

int rank_count_from(const Field& field) {
  const int64_t ranks = field.integer();
  if (ranks < 1 || ranks > limits::kRanks)
    field.fail("{} is out of range; give 1 to {}", ranks, limits::kRanks);
  return static_cast<int>(ranks);
}

}  // namespace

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
  for (const MeshAxis& axis : mesh.axes()) axes.push_back({{"name", axis.name}, {"size", axis.size}});
  return {{"axes", axes}};
}

Cluster cluster_from_json(const Field& field) {
  field.expect_format("dtplan.cluster/1");
  field.allow_only({"format", "name", "gpu", "collective_launch_us", "levels"});
  const Field gpu = field["gpu"];
  gpu.allow_only({"name", "memory_bytes", "memory_gb_per_s", "launch_us", "half_tflops", "float32_tflops",
                  "float64_tflops"});
  Cluster cluster{field["name"].text(),
                  {gpu["name"].text(), gpu["memory_bytes"].integer(), gpu["memory_gb_per_s"].real(),
                   gpu["launch_us"].real(), gpu["half_tflops"].real(), gpu["float32_tflops"].real(),
                   gpu["float64_tflops"].real()},
                  field["collective_launch_us"].real(),
                  {}};
  for (const Field& level : field["levels"].items()) {
    level.allow_only({"name", "gpus", "gb_per_s", "hop_us"});
    cluster.levels.push_back({level["name"].text(), level.find("gpus") ? rank_count_from(level["gpus"]) : 0,
                              level["gb_per_s"].real(), level["hop_us"].real()});
  }
  check_cluster(cluster);
  return cluster;
}

Json to_json(const Cluster& cluster) {
  Json levels = Json::array();
  for (const NetworkLevel& level : cluster.levels) {
    levels.push_back(
        {{"name", level.name}, {"gpus", level.gpus}, {"gb_per_s", level.gb_per_s}, {"hop_us", level.hop_us}});
    if (level.gpus == 0) levels.back().erase("gpus");
  }
  const Gpu& gpu = cluster.gpu;
  return {{"format", "dtplan.cluster/1"},
          {"name", cluster.name},
          {"gpu",
           {{"name", gpu.name},
            {"memory_bytes", gpu.memory_bytes},
            {"memory_gb_per_s", gpu.memory_gb_per_s},
            {"launch_us", gpu.launch_us},
            {"half_tflops", gpu.half_tflops},
            {"float32_tflops", gpu.float32_tflops},
            {"float64_tflops", gpu.float64_tflops}}},
          {"collective_launch_us", cluster.collective_launch_us},
          {"levels", levels}};
}

}  // namespace dtplan::io
