#include "planner/cost/hardware/cluster_json.h"

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/cost/cluster_figures.h"
#include "planner/cost/hardware/presets.h"

namespace dtplan::io {
namespace {

constexpr std::array<std::pair<std::string_view, bool Framework::*>, 10> kFrameworkFlags = {
    {{"fuses", &Framework::fuses},
     {"annotated", &Framework::is_annotated},
     {"tf32", &Framework::uses_tf32},
     {"folds_experts", &Framework::folds_experts},
     {"fuses_accumulation", &Framework::fuses_accumulation},
     {"keeps_fp8_inputs", &Framework::keeps_fp8_inputs},
     {"keeps_half_gradients", &Framework::keeps_half_gradients},
     {"broadcasts_updates", &Framework::broadcasts_updates},
     {"clips_gradients", &Framework::clips_gradients},
     {"copy_engines", &Framework::uses_copy_engines}}};

template <size_t Count>
size_t place_among(const Field& field, const std::array<std::string_view, Count>& names) {
  const auto found = std::ranges::find(names, lowercase(field.text()));
  if (found == names.end())
    field.fail("'{}' is not one of {}", field.text(), join({names.begin(), names.end()}, ", "));
  return found - names.begin();
}

/// Returns whether it found any.
template <class Part, size_t Count>
bool read_figures(const Field& object, const std::array<Figure<Part>, Count>& figures, Part& part,
                  bool needs_main = false) {
  bool has_any = false;
  for (const Figure<Part>& figure : figures) {
    const auto value = figure.is_required && needs_main ? object[figure.name] : object.find(figure.name);
    if (value) part.*figure.member = value->real();
    has_any = has_any || value;
  }
  return has_any;
}

/// Reads a cluster over a copy of another. With no "base", the main figures may not be left out.
class ClusterReader {
 public:
  explicit ClusterReader(const Field& field) : field_(field), has_base_(field.find("base").has_value()) {}

  Cluster read(Cluster cluster) const {
    field_.expect_format("dtplan.cluster/1");
    field_.allow_only(
        {"format", "name", "base", "gpu", "host", "collective_launch_us", "levels", "framework"});
    if (const auto name = main(field_, "name")) cluster.name = name->text();
    if (const auto gpu = main(field_, "gpu")) read_gpu(*gpu, cluster.gpu);
    if (const auto launch = main(field_, "collective_launch_us"))
      cluster.collective_launch_us = launch->real();
    if (const auto levels = main(field_, "levels")) read_levels(*levels, cluster);
    if (const auto framework = field_.find("framework")) read_framework(*framework, cluster);
    if (const auto host = field_.find("host")) {
      host->allow_only({"gpus", "op_us", "collective_us", "enqueue_us"});
      if (const auto gpus = host->find("gpus")) cluster.host.gpus = rank_count_from(*gpus);
      read_figures(*host, kHostFigures, cluster.host);
    }
    check_cluster(cluster);
    return cluster;
  }

 private:
  std::optional<Field> main(const Field& object, std::string_view key) const {
    return has_base_ ? object.find(key) : object[key];
  }

  void read_gpu(const Field& field, Gpu& gpu) const {
    field.allow_only({"name", "memory_bytes", "multiprocessors", "memory_gb_per_s", "launch_us",
                      "peak_half_tflops", "half_tflops", "float8_tflops", "float32_tflops", "float64_tflops",
                      "attention_share", "overlap_slowdown", "flash2_share", "attention_start_us",
                      "tf32_tflops", "burst_speedup", "burst", "block_scales", "estimated"});
    if (const auto name = main(field, "name")) gpu.name = name->text();
    if (const auto bytes = main(field, "memory_bytes")) gpu.memory_bytes = bytes->integer();
    if (const auto processors = field.find("multiprocessors"))
      gpu.multiprocessors = rank_count_from(*processors);
    if (!has_base_) gpu.peak_half_tflops = gpu.float8_tflops = field["half_tflops"].real();
    for (const Figure<Gpu>& figure : kGpuFigures) {
      if (!has_base_ && figure.is_rare) gpu.*figure.member = Gpu{}.*figure.member;
      if (!has_base_ || field.find(figure.name)) std::erase(gpu.estimated, figure.name);
    }
    // One share that is given holds for every library.
    if (field.find("attention_share")) gpu.flash2_share = 0;
    read_figures(field, kGpuFigures, gpu, !has_base_);
    gpu.has_block_scales = field.flag_or("block_scales", has_base_ && gpu.has_block_scales);
    gpu.is_burst = field.flag_or("burst", false);
    for (const Field& name : field.find("estimated") ? field["estimated"].items() : std::vector<Field>{}) {
      if (std::ranges::count(kGpuFigures, name.text(), &Figure<Gpu>::name) == 0)
        name.fail("'{}' is not one of a GPU's figures", name.text());
      if (std::ranges::count(gpu.estimated, name.text()) == 0) gpu.estimated.push_back(name.text());
    }
  }

  /// The first level starts from the preset's links inside a node, and the others from its network.
  void read_levels(const Field& field, Cluster& cluster) const {
    const std::vector<NetworkLevel> inherited = std::exchange(cluster.levels, {});
    const std::vector<Field> items = field.items();
    for (const Field& item : items) {
      NetworkLevel level = cluster.levels.empty() ? inherited.front() : inherited.back();
      if (!has_base_ || &item == &items.back()) level.gpus = 0;
      if (!has_base_) level.tuning.switch_rate = 0;
      if (const auto name = main(item, "name")) level.name = name->text();
      read_level(item, level);
      read_figures(item, kLevelFigures, level, !has_base_);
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
  for (const Figure<Part>& figure : figures) {
    if (!figure.is_rare || part.*figure.member != Part{}.*figure.member)
      object[std::string(figure.name)] = part.*figure.member;
  }
  return object;
}

Json to_json(const Framework& framework) {
  Json overlaps = Json::array();
  for (size_t kind = 0; kind < kOverlapNames.size(); ++kind) {
    if (framework.overlaps[kind]) overlaps.push_back(kOverlapNames[kind]);
  }
  Json json = with_figures({{"name", framework.name},
                            {"attention", kAttentionLibraryNames[static_cast<size_t>(framework.attention)]},
                            {"dispatcher", kDispatcherNames[static_cast<size_t>(framework.dispatcher)]},
                            {"context", kContextNames[static_cast<size_t>(framework.context)]},
                            {"overlap", overlaps}},
                           framework, kFrameworkFigures);
  for (const auto& [name, flag] : kFrameworkFlags) {
    if (framework.*flag) json[std::string(name)] = true;
  }
  return json;
}

}  // namespace

int rank_count_from(const Field& field) {
  const int64_t ranks = field.integer();
  if (ranks < 1 || ranks > limits::kRanks)
    field.fail("{} is out of range; give 1 to {}", ranks, limits::kRanks);
  return static_cast<int>(ranks);
}

void read_level(const Field& field, NetworkLevel& level) {
  field.allow_only({"name", "gpus", "gb_per_s", "hop_us", "tuning", "estimated"});
  level.name = field.text_or("name", level.name);
  if (const auto gpus = field.find("gpus")) level.gpus = rank_count_from(*gpus);
  const bool has_figures = read_figures(field, kLevelFigures, level);
  level.is_estimated = field.flag_or("estimated", level.is_estimated && !has_figures);
  if (const auto tuning = field.find("tuning")) {
    tuning->allow_only({"ll_rate", "ll128_hop", "ll128_rate", "simple_hop", "tree_hop", "tree_rate",
                        "switch_hop", "switch_rate", "peer_hop", "all_to_all_rate", "inner_hop", "inner_rate",
                        "ramp_us"});
    read_figures(*tuning, kTuningFigures, level.tuning);
  }
}

void read_framework(const Field& field, Cluster& cluster) {
  field.allow_only({"name",
                    "base",
                    "op_us",
                    "collective_us",
                    "attention",
                    "overlap",
                    "hidden_share",
                    "allocator_waste",
                    "dispatch_us",
                    "fuses",
                    "tf32",
                    "annotated",
                    "causal_balance",
                    "fuses_accumulation",
                    "keeps_fp8_inputs",
                    "dispatcher",
                    "context",
                    "folds_experts",
                    "keeps_half_gradients",
                    "broadcasts_updates",
                    "clips_gradients",
                    "copy_engines"});
  if (const auto base = field.find("base")) base->blame([&] { set_framework(base->text(), cluster); });
  Framework& framework = cluster.framework;
  framework.name = field.text_or("name", framework.name);
  read_figures(field, kHostFigures, cluster.host);
  read_figures(field, kFrameworkFigures, framework);
  if (framework.hidden_share > 1) field["hidden_share"].fail("a share is at most 1");
  if (framework.causal_balance > 1) field["causal_balance"].fail("a share is at most 1");
  for (const auto& [name, flag] : kFrameworkFlags) framework.*flag = field.flag_or(name, framework.*flag);
  if (const auto library = field.find("attention"))
    framework.attention = static_cast<AttentionLibrary>(place_among(*library, kAttentionLibraryNames));
  if (const auto dispatcher = field.find("dispatcher"))
    framework.dispatcher = static_cast<Dispatcher>(place_among(*dispatcher, kDispatcherNames));
  if (const auto context = field.find("context"))
    framework.context = static_cast<ContextMethod>(place_among(*context, kContextNames));
  if (const auto overlaps = field.find("overlap")) {
    framework.overlaps = {};
    for (const Field& kind : overlaps->items()) framework.overlaps[place_among(kind, kOverlapNames)] = true;
  }
}

Cluster cluster_from_json(const Field& field) {
  const std::optional<Field> base = field.find("base");
  return ClusterReader(field).read(base ? base->blame([&] { return cluster_preset(base->text()); })
                                        : default_cluster());
}

Cluster whole_cluster_from_json(const Field& field) {
  Cluster blank;
  blank.levels.emplace_back();
  return ClusterReader(field).read(blank);
}

Json to_json(const Cluster& cluster) {
  Json levels = Json::array();
  for (const NetworkLevel& level : cluster.levels) {
    levels.push_back(with_figures({{"name", level.name}, {"gpus", level.gpus}}, level, kLevelFigures));
    if (level.gpus == 0) levels.back().erase("gpus");
    levels.back()["tuning"] = with_figures(Json::object(), level.tuning, kTuningFigures);
    if (level.is_estimated) levels.back()["estimated"] = true;
  }
  const Gpu& gpu = cluster.gpu;
  Json json = {{"format", "dtplan.cluster/1"},
               {"name", cluster.name},
               {"gpu", with_figures({{"name", gpu.name},
                                     {"memory_bytes", gpu.memory_bytes},
                                     {"multiprocessors", gpu.multiprocessors}},
                                    gpu, kGpuFigures)},
               {"host", with_figures({{"gpus", cluster.host.gpus}}, cluster.host, kHostFigures)},
               {"collective_launch_us", cluster.collective_launch_us},
               {"levels", levels}};
  if (gpu.has_block_scales) json["gpu"]["block_scales"] = true;
  if (gpu.is_burst) json["gpu"]["burst"] = true;
  if (!gpu.estimated.empty()) json["gpu"]["estimated"] = gpu.estimated;
  if (cluster.framework != Framework{}) json["framework"] = to_json(cluster.framework);
  return json;
}

}  // namespace dtplan::io
