#include "planner/cost/cluster.h"

#include "planner/base/arithmetic.h"

namespace dtplan {

// docs/cost-model.md says where these figures come from.
const std::vector<Cluster>& cluster_presets() {
  constexpr int64_t kGb = 1'000'000'000;
  static const std::vector<Cluster> presets = {
      {"h100",
       {"H100 SXM", 80 * kGb, 2900, 3, 700, 50, 50},
       6.6,
       {{"nvlink", 8, 362, 0.6}, {"infiniband", 0, 45, 2.7}}},
      {"h200",
       {"H200 SXM", 141 * kGb, 4010, 3, 700, 50, 50},
       6.6,
       {{"nvlink", 8, 362, 0.6}, {"infiniband", 0, 45, 2.7}}},
      {"a100",
       {"A100 SXM", 80 * kGb, 1610, 3, 240, 17, 17},
       6.6,
       {{"nvlink", 8, 223, 0.6}, {"infiniband", 0, 22.5, 2.7}}},
  };
  return presets;
}

void check_cluster(const Cluster& cluster) {
  const auto check = [](std::string_view field, double value, double least) {
    if (!(value >= least && value < 1e19))
      throw InputError("{} is {}; give it a finite value of at least {}", field, value, least);
  };
  constexpr double kLeastRate = 1e-3;
  const Gpu& gpu = cluster.gpu;
  check("gpu.memory_bytes", static_cast<double>(gpu.memory_bytes), 1);
  check("gpu.memory_gb_per_s", gpu.memory_gb_per_s, kLeastRate);
  check("gpu.launch_us", gpu.launch_us, 0);
  check("gpu.half_tflops", gpu.half_tflops, kLeastRate);
  check("gpu.float32_tflops", gpu.float32_tflops, kLeastRate);
  check("gpu.float64_tflops", gpu.float64_tflops, kLeastRate);
  check("collective_launch_us", cluster.collective_launch_us, 0);
  if (cluster.levels.empty() || cluster.levels.back().gpus != 0) {
    throw InputError("the last of the levels must join every GPU; leave out its \"gpus\"");
  }
  int inner = 1;
  for (int index = 0; index < count(cluster.levels); ++index) {
    const NetworkLevel& level = cluster.levels[index];
    check(fmt::format("levels[{}].gb_per_s", index), level.gb_per_s, kLeastRate);
    check(fmt::format("levels[{}].hop_us", index), level.hop_us, 0);
    if (index + 1 == count(cluster.levels)) break;
    if (level.gpus < inner || level.gpus % inner != 0) {
      throw InputError("levels[{}].gpus is {}; make it a multiple of {}", index, level.gpus, inner);
    }
    inner = level.gpus;
  }
}

}  // namespace dtplan
