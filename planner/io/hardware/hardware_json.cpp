#include "planner/io/hardware/hardware_json.h"

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/cost/cluster_figures.h"

namespace dtplan::io {
namespace {

int rank_count_from(const Field& field) {
  const int64_t ranks = field.integer();
  if (ranks < 1 || ranks > limits::kRanks)
    field.fail("{} is out of range; give 1 to {}", ranks, limits::kRanks);
  return static_cast<int>(ranks);
}

/// Reads a cluster over a copy of a preset. With no "base", the main figures may not be left out.
class ClusterReader {
 public:
  explicit ClusterReader(const Field& field) : field_(field), has_base_(field.find("base").has_value()) {}

  Cluster read() const {
    field_.expect_format("dtplan.cluster/1");
    field_.allow_only({"format", "name", "base", "gpu", "host", "collective_launch_us", "levels"});
    Cluster cluster = has_base_ ? preset(field_["base"]) : cluster_presets().front();
    if (const auto name = main(field_, "name")) cluster.name = name->text();
    if (const auto gpu = main(field_, "gpu")) read_gpu(*gpu, cluster.gpu);
    if (const auto launch = main(field_, "collective_launch_us"))
      cluster.collective_launch_us = launch->real();
    if (const auto levels = main(field_, "levels")) read_levels(*levels, cluster);
    if (const auto host = field_.find("host")) {
      host->allow_only({"gpus", "op_us", "collective_us", "enqueue_us"});
      if (const auto gpus = host->find("gpus")) cluster.host.gpus = rank_count_from(*gpus);
      read_figures(*host, kHostFigures, cluster.host);
    }
    check_cluster(cluster);
    return cluster;
  }

 private:
  static Cluster preset(const Field& base) {
    std::vector<std::string> names;
    for (const Cluster& cluster : cluster_presets()) {
      if (cluster.name == lowercase(base.text())) return cluster;
      names.push_back(cluster.name);
    }
    base.fail("'{}' is not a preset; give one of {}", base.text(), join(names, ", "));
  }

  std::optional<Field> main(const Field& object, std::string_view key) const {
    return has_base_ ? object.find(key) : object[key];
  }

  template <class Part, size_t Count>
  void read_figures(const Field& object, const std::array<Figure<Part>, Count>& figures, Part& part) const {
    for (const Figure<Part>& figure : figures) {
      if (const auto value = figure.is_required ? main(object, figure.name) : object.find(figure.name))
        part.*figure.member = value->real();
    }
  }

  void read_gpu(const Field& field, Gpu& gpu) const {
    field.allow_only({"name", "memory_bytes", "multiprocessors", "memory_gb_per_s", "launch_us",
                      "peak_half_tflops", "half_tflops", "float8_tflops", "float32_tflops", "float64_tflops",
                      "attention_share", "overlap_slowdown"});
    if (const auto name = main(field, "name")) gpu.name = name->text();
    if (const auto bytes = main(field, "memory_bytes")) gpu.memory_bytes = bytes->integer();
    if (const auto processors = field.find("multiprocessors"))
      gpu.multiprocessors = rank_count_from(*processors);
    if (!has_base_) gpu.peak_half_tflops = gpu.float8_tflops = field["half_tflops"].real();
    read_figures(field, kGpuFigures, gpu);
  }

  /// The first level starts from the preset's links inside a node, and the others from its network.
  void read_levels(const Field& field, Cluster& cluster) const {
    const std::vector<NetworkLevel> inherited = std::exchange(cluster.levels, {});
    const std::vector<Field> items = field.items();
    for (const Field& item : items) {
      item.allow_only({"name", "gpus", "gb_per_s", "hop_us", "tuning"});
      NetworkLevel level = cluster.levels.empty() ? inherited.front() : inherited.back();
      if (!has_base_ || &item == &items.back()) level.gpus = 0;
      if (!has_base_) level.tuning.switch_rate = 0;
      if (const auto name = main(item, "name")) level.name = name->text();
      if (const auto gpus = item.find("gpus")) level.gpus = rank_count_from(*gpus);
      read_figures(item, kLevelFigures, level);
      if (const auto tuning = item.find("tuning")) {
        tuning->allow_only({"ll_rate", "ll128_hop", "ll128_rate", "simple_hop", "tree_hop", "tree_rate",
                            "switch_hop", "switch_rate", "peer_hop", "all_to_all_rate", "inner_hop",
                            "inner_rate", "ramp_us"});
        read_figures(*tuning, kTuningFigures, level.tuning);
      }
      cluster.levels.push_back(std::move(level));
    }
    if (const int domain = items.empty() ? 0 : cluster.levels.front().gpus; domain > 0)
      cluster.host.gpus = has_base_ ? std::min(cluster.host.gpus, domain) : domain;
  }

  const Field& field_;
  bool has_base_;
};

template <class Part, size_t Count>
Json with_figures(Json object, const Part& part, const std::array<Figure<Part>, Count>& figures) {
  for (const Figure<Part>& figure : figures) object[std::string(figure.name)] = part.*figure.member;
  return object;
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
  const Mesh whole = mesh.whole();
  for (const MeshAxis& axis : whole.axes()) axes.push_back({{"name", axis.name}, {"size", axis.size}});
  return {{"axes", axes}};
}

Cluster cluster_from_json(const Field& field) { return ClusterReader(field).read(); }

Json to_json(const Cluster& cluster) {
  Json levels = Json::array();
  for (const NetworkLevel& level : cluster.levels) {
    levels.push_back(with_figures({{"name", level.name}, {"gpus", level.gpus}}, level, kLevelFigures));
    if (level.gpus == 0) levels.back().erase("gpus");
    levels.back()["tuning"] = with_figures(Json::object(), level.tuning, kTuningFigures);
  }
  const Gpu& gpu = cluster.gpu;
  return {{"format", "dtplan.cluster/1"},
          {"name", cluster.name},
          {"gpu", with_figures({{"name", gpu.name},
                                {"memory_bytes", gpu.memory_bytes},
                                {"multiprocessors", gpu.multiprocessors}},
                               gpu, kGpuFigures)},
          {"host", with_figures({{"gpus", cluster.host.gpus}}, cluster.host, kHostFigures)},
          {"collective_launch_us", cluster.collective_launch_us},
          {"levels", levels}};
}

}  // namespace dtplan::io
