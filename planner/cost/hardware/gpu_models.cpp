#include "planner/cost/hardware/gpu_models.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "planner/base/text.h"
#include "planner/cost/hardware/presets.h"

namespace dtplan {
namespace {

struct GpuModel {
  std::string_view words, optional_words;  ///< Of CUDA's name for it.
  std::string_view preset;
};

// clang-format off
constexpr auto kModels = std::to_array<GpuModel>({
    {"h100",                 "80gb",             "h100"},
    {"h100 pcie",            "80gb",             "h100-pcie"},
    {"h100 nvl",             "94gb",             "h100-nvl"},
    {"h200",                 "141gb",            "h200"},
    {"h200 nvl",             "141gb",            "h200-nvl"},
    {"h800",                 "80gb",             "h800"},
    {"gh200",                "96gb 120gb 480gb", "gh200"},
    {"gh200 144g",           "",                 "gh200-144gb"},
    {"a100",                 "80gb",             "a100"},
    {"a100 40gb",            "",                 "a100-40gb"},
    {"a100 pcie",            "80gb",             "a100-pcie"},
    {"a100 pcie 40gb",       "",                 "a100-pcie-40gb"},
    {"a800",                 "80gb",             "a800"},
    {"b200",                 "180gb",            "b200"},
    {"gb200",                "186gb",            "gb200"},
    {"b300",                 "ac",               "b300"},
    {"l40s",                 "",                 "l40s"},
    {"rtx 4090",             "geforce",          "rtx4090"},
    {"rtx 5090",             "geforce",          "rtx5090"},
    {"mi300x",               "amd instinct",     "mi300x"},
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

}  // namespace

std::optional<Cluster> cluster_of_gpu(std::string_view device) {
  for (const GpuModel& model : kModels) {
    std::set<std::string> words = telling_words(device);
    for (const std::string& optional : telling_words(model.optional_words)) words.erase(optional);
    if (words == telling_words(model.words)) return cluster_preset(model.preset);
  }
  return std::nullopt;
}

void scale_matmuls(Gpu& gpu, double factor) {
  for (double* rate :
       {&gpu.half_tflops, &gpu.float8_tflops, &gpu.float32_tflops, &gpu.float64_tflops, &gpu.tf32_tflops})
    *rate *= factor;
}

}  // namespace dtplan
