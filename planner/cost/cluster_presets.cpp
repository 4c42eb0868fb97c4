#include "planner/cost/cluster.h"

// docs/cost-model.md says where these figures come from.
namespace dtplan {
namespace {

/// A GPU's memory is the total that CUDA reports, in whole MiB. The GB of its name are neither 10^9 nor 2^30
/// bytes.
constexpr int64_t gibibytes(double reported) { return static_cast<int64_t>(reported * 1024) << 20; }

Cluster h100() {
  const Gpu gpu{.name = "H100 SXM",
                .memory_bytes = gibibytes(79.18),
                .multiprocessors = 132,
                .memory_gb_per_s = 2900,
                .launch_us = 3,
                .peak_half_tflops = 989,
                .half_tflops = 620,
                .float8_tflops = 1100,
                .float32_tflops = 50,
                .float64_tflops = 50,
                .attention_share = 0.55,
                .overlap_slowdown = 0.3};
  const LinkTuning nvlink{.ll_rate = 0.54,
                          .ll128_hop = 4.2,
                          .ll128_rate = 0.64,
                          .simple_hop = 11,
                          .tree_hop = 0.91,
                          .tree_rate = 0.71,
                          .switch_hop = 54,
                          .switch_rate = 0.85,
                          .peer_hop = 1.9,
                          .all_to_all_rate = 0.97,
                          .inner_hop = 0,
                          .inner_rate = 1,
                          .ramp_us = 3.8};
  const LinkTuning infiniband{.ll_rate = 0.04,
                              .ll128_hop = 1.5,
                              .ll128_rate = 0.94,
                              .simple_hop = 6.7,
                              .tree_hop = 1.1,
                              .tree_rate = 0.87,
                              .switch_hop = 0,
                              .switch_rate = 0,
                              .peer_hop = 0.46,
                              .all_to_all_rate = 0.97,
                              .inner_hop = 0.4,
                              .inner_rate = 0.91,
                              .ramp_us = 2.4};
  return {"h100",
          gpu,
          {.gpus = 8, .op_us = 0, .collective_us = 0, .enqueue_us = 3.4},
          8.2,
          {{"nvlink", 8, 360, 0.65, nvlink}, {"infiniband", 0, 48.4, 7, infiniband}}};
}

Cluster h200() {
  Cluster cluster = h100();
  cluster.name = "h200";
  cluster.gpu.name = "H200 SXM";
  cluster.gpu.memory_bytes = gibibytes(139.8);
  cluster.gpu.memory_gb_per_s = 4010;
  return cluster;
}

Cluster a100() {
  Cluster cluster = h100();
  cluster.name = "a100";
  cluster.gpu = {.name = "A100 SXM",
                 .memory_bytes = gibibytes(79.2),
                 .multiprocessors = 108,
                 .memory_gb_per_s = 1610,
                 .launch_us = 3,
                 .peak_half_tflops = 312,
                 .half_tflops = 235,
                 .float8_tflops = 235,
                 .float32_tflops = 17,
                 .float64_tflops = 17,
                 .attention_share = 0.8,
                 .overlap_slowdown = 0.3};
  NetworkLevel& nvlink = cluster.levels[0];
  nvlink.gb_per_s = 245;
  nvlink.tuning.ll_rate = 0.14;
  nvlink.tuning.ll128_rate = 0.54;
  nvlink.tuning.switch_rate = 0;
  nvlink.tuning.ramp_us = 66;
  cluster.levels[1].gb_per_s = 24;
  return cluster;
}

Cluster b200() {
  Cluster cluster = h100();
  cluster.name = "b200";
  cluster.gpu = {.name = "B200",
                 .memory_bytes = gibibytes(178.35),
                 .multiprocessors = 148,
                 .memory_gb_per_s = 6800,
                 .launch_us = 3,
                 .peak_half_tflops = 2250,
                 .half_tflops = 1360,
                 .float8_tflops = 2680,
                 .float32_tflops = 60,
                 .float64_tflops = 33,
                 .attention_share = 0.6,
                 .overlap_slowdown = 0.3};
  NetworkLevel& nvlink = cluster.levels[0];
  nvlink.gb_per_s = 678;
  nvlink.hop_us = 1.2;
  nvlink.tuning.ll_rate = 0.47;
  nvlink.tuning.ll128_rate = 0.94;
  nvlink.tuning.switch_hop = 39;
  nvlink.tuning.switch_rate = 0.8;
  nvlink.tuning.ramp_us = 5.4;
  return cluster;
}

Cluster gb200() {
  Cluster cluster = b200();
  cluster.name = "gb200";
  cluster.gpu.name = "GB200";
  cluster.gpu.memory_bytes = gibibytes(184.0);
  cluster.gpu.peak_half_tflops = 2500;
  cluster.gpu.half_tflops = 1420;
  cluster.gpu.float8_tflops = 2820;
  cluster.host.gpus = 4;
  NetworkLevel& nvlink = cluster.levels[0];
  nvlink.gpus = 72;
  nvlink.tuning.switch_hop = 47;
  nvlink.tuning.switch_rate = 0.61;
  nvlink.tuning.ramp_us = 11;
  cluster.levels[1].tuning.inner_rate = 0.45;
  cluster.levels[1].tuning.ramp_us = 135;
  return cluster;
}

}  // namespace

const std::vector<Cluster>& cluster_presets() {
  static const std::vector<Cluster> presets = {h100(), h200(), a100(), b200(), gb200()};
  return presets;
}

}  // namespace dtplan
