#pragma once

#include <array>
#include <string_view>

#include "planner/cost/cluster.h"

/// A cluster's real numbers by name, for the code that reads, writes, checks or fits them all alike.
namespace dtplan {

template <class Part>
struct Figure {
  std::string_view name;
  double Part::*member;
  double least = 0;
  bool is_required = false;  ///< In a file that is not based on a preset.
  bool is_rare = false;      ///< It is written only if it is not as the part starts.
};

/// Rates divide, so they may not be 0.
constexpr double kMinRate = 1e-3;

constexpr auto kGpuFigures = std::to_array<Figure<Gpu>>({
    {"memory_gb_per_s", &Gpu::memory_gb_per_s, kMinRate, true},
    {"launch_us", &Gpu::launch_us, 0, true},
    {"half_tflops", &Gpu::half_tflops, kMinRate, true},
    {"peak_half_tflops", &Gpu::peak_half_tflops, kMinRate},
    {"float8_tflops", &Gpu::float8_tflops, kMinRate},
    {"float32_tflops", &Gpu::float32_tflops, kMinRate, true},
    {"float64_tflops", &Gpu::float64_tflops, kMinRate, true},
    {"attention_share", &Gpu::attention_share, kMinRate},
    {"overlap_slowdown", &Gpu::overlap_slowdown},
    {"flash2_share", &Gpu::flash2_share, 0, false, true},
    {"attention_start_us", &Gpu::attention_start_us, 0, false, true},
    {"tf32_tflops", &Gpu::tf32_tflops, 0, false, true},
    {"burst_speedup", &Gpu::burst_speedup, 1, false, true},
});

constexpr auto kFrameworkFigures = std::to_array<Figure<Framework>>({
    {"hidden_share", &Framework::hidden_share},
    {"allocator_waste", &Framework::allocator_waste},
    {"dispatch_us", &Framework::dispatch_us},
    {"causal_balance", &Framework::causal_balance},
});

constexpr auto kHostFigures = std::to_array<Figure<Host>>({
    {"op_us", &Host::op_us},
    {"collective_us", &Host::collective_us},
    {"enqueue_us", &Host::enqueue_us},
});

constexpr auto kLevelFigures = std::to_array<Figure<NetworkLevel>>({
    {"gb_per_s", &NetworkLevel::gb_per_s, kMinRate, true},
    {"hop_us", &NetworkLevel::hop_us, 0, true},
});

constexpr auto kTuningFigures = std::to_array<Figure<LinkTuning>>({
    {"ll_rate", &LinkTuning::ll_rate, kMinRate},
    {"ll128_hop", &LinkTuning::ll128_hop},
    {"ll128_rate", &LinkTuning::ll128_rate, kMinRate},
    {"simple_hop", &LinkTuning::simple_hop},
    {"tree_hop", &LinkTuning::tree_hop},
    {"tree_rate", &LinkTuning::tree_rate, kMinRate},
    {"switch_hop", &LinkTuning::switch_hop},
    {"switch_rate", &LinkTuning::switch_rate},
    {"peer_hop", &LinkTuning::peer_hop},
    {"all_to_all_rate", &LinkTuning::all_to_all_rate, kMinRate},
    {"inner_hop", &LinkTuning::inner_hop},
    {"inner_rate", &LinkTuning::inner_rate, kMinRate},
    {"ramp_us", &LinkTuning::ramp_us},
});

}  // namespace dtplan
