#include "planner/cost/gpu_models.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "planner/base/text.h"

// docs/calibration.md says where these figures come from.
namespace dtplan {
namespace {

enum class Link : uint8_t { nvswitch, nvlink, pcie };

/// A GPU model that has a preset's chip. What is 0 or empty is as in the preset.
struct GpuModel {
  std::string_view words, optional_words;  ///< Of CUDA's name for it.
  std::string_view preset, name{};
  double gibibytes = 0;
  int multiprocessors = 0;
  double peak_half_tflops = 0;
  double matmul_share = 1, bandwidth_share = 1;  ///< Of the preset's rates.
  Link link = Link::nvswitch;
  double link_gb_per_s = 0;
};

// Estimates: 5/8 of the line rate of 16 lanes.
constexpr double kPcie4 = 20, kPcie5 = 40;

// clang-format off
constexpr auto kModels = std::to_array<GpuModel>({
    {"h100", "80gb", "h100"},
    {"h200", "141gb", "h200"},
    {"a100", "80gb", "a100"},
    {"b200", "180gb", "b200"},
    {"gb200", "186gb", "gb200"},
    {"h100 pcie",      "80gb",             "h100", "H100 PCIe",      79.1,  114, 756, 0.61, 0.60, Link::pcie, kPcie5},
    {"h100 nvl",       "94gb",             "h100", "H100 NVL",       92.6,  0,   835, 0.59, 1.16, Link::pcie, kPcie5},
    {"h200 nvl",       "141gb",            "h200", "H200 NVL",       0,     0,   835, 0.84, 1,    Link::pcie, kPcie5},
    {"h800",           "80gb",             "h100", "H800 SXM",       0,     0,   0,   1,    1,    Link::nvswitch, 160},
    {"gh200",          "96gb 120gb 480gb", "h100", "GH200 96GB",     94.5,  0,   0,   1.04, 1.19, Link::nvlink},
    {"gh200 144g",     "",                 "h200", "GH200 144GB",    142.5, 0,   0,   1.04, 1,    Link::nvlink},
    {"a100 40gb",      "",                 "a100", "A100 SXM 40GB",  39.39, 0,   0,   1,    0.76},
    {"a100 pcie",      "80gb",             "a100", "A100 PCIe",      0,     0,   0,   0.96, 0.95, Link::pcie, kPcie4},
    {"a100 pcie 40gb", "",                 "a100", "A100 PCIe 40GB", 39.39, 0,   0,   0.96, 0.76, Link::pcie, kPcie4},
    {"a800",           "80gb",             "a100", "A800 SXM",       0,     0,   0,   1,    1,    Link::nvswitch, 160},
});
// clang-format on

/// Without the maker's name, and the socket and kind of memory, which tell no two models apart.
std::set<std::string> telling_words(std::string_view name) {
  std::string text = lowercase(name);
  std::ranges::replace_if(
      text, [](unsigned char letter) { return std::isalnum(letter) == 0; }, ' ');
  std::set<std::string> words;
  for (const std::string_view word : split(text, ' ')) {
    if (!word.empty() && word != "nvidia" && !word.starts_with("sxm") && !word.starts_with("hbm"))
      words.emplace(word);
  }
  return words;
}

Cluster cluster_of(const GpuModel& model) {
  Cluster cluster = *std::ranges::find(cluster_presets(), model.preset, &Cluster::name);
  Gpu& gpu = cluster.gpu;
  if (!model.name.empty()) gpu.name = model.name;
  if (model.gibibytes > 0) gpu.memory_bytes = static_cast<int64_t>(model.gibibytes * 1024) << 20;
  if (model.multiprocessors > 0) gpu.multiprocessors = model.multiprocessors;
  if (model.peak_half_tflops > 0) gpu.peak_half_tflops = model.peak_half_tflops;
  scale_matmuls(gpu, model.matmul_share);
  gpu.memory_gb_per_s *= model.bandwidth_share;
  NetworkLevel& node = cluster.levels.front();
  if (model.link_gb_per_s > 0) node.gb_per_s = model.link_gb_per_s;
  if (model.link == Link::pcie) join_by_pcie(cluster, model.link_gb_per_s);
  if (model.link == Link::nvlink) {
    // A superchip is a node by itself, unless the logs show several in one.
    node.gpus = cluster.host.gpus = 1;
    node.tuning.switch_rate = 0;
  }
  if (model.link != Link::nvswitch) cluster.name = lowercase(model.name);
  return cluster;
}

}  // namespace

std::optional<Cluster> cluster_of_gpu(std::string_view device) {
  for (const GpuModel& model : kModels) {
    std::set<std::string> words = telling_words(device);
    for (const std::string& optional : telling_words(model.optional_words)) words.erase(optional);
    if (words == telling_words(model.words)) return cluster_of(model);
  }
  return std::nullopt;
}

void scale_matmuls(Gpu& gpu, double factor) {
  for (double* rate : {&gpu.half_tflops, &gpu.float8_tflops, &gpu.float32_tflops, &gpu.float64_tflops})
    *rate *= factor;
}

void join_by_pcie(Cluster& cluster, double gb_per_s) {
  NetworkLevel& node = cluster.levels.front();
  node.name = "pcie";
  node.gb_per_s = gb_per_s;
  // The latencies are those of NCCL's tuning model.
  node.hop_us = 1;
  node.tuning.ll128_hop = 2.5;
  node.tuning.simple_hop = 5.7;
  node.tuning.switch_rate = 0;
}

}  // namespace dtplan
