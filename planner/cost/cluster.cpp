#include "planner/cost/cluster.h"

#include "planner/base/arithmetic.h"
#include "planner/cost/cluster_figures.h"

namespace dtplan {
namespace {

void check_figure(std::string_view place, std::string_view name, double value, double least) {
  if (!(value >= least && value < 1e19))
    throw InputError("{}{} is {}; give it a finite value of at least {}", place, name, value, least);
}

template <class Part, size_t Count>
void check_figures(std::string_view place, const Part& part, const std::array<Figure<Part>, Count>& figures) {
  for (const Figure<Part>& figure : figures)
    check_figure(place, figure.name, part.*figure.member, figure.least);
}

}  // namespace

Gpu running_gpu(const Cluster& cluster) {
  Gpu gpu = cluster.gpu;
  const double speedup = gpu.is_burst ? gpu.burst_speedup : 1;
  gpu.half_tflops *= speedup;
  gpu.float8_tflops *= speedup;
  if (cluster.framework.uses_tf32 && gpu.tf32_tflops > 0) gpu.float32_tflops = speedup * gpu.tf32_tflops;
  if (cluster.framework.attention == AttentionLibrary::flash2 && gpu.flash2_share > 0)
    gpu.attention_share = gpu.flash2_share;
  return gpu;
}

void check_cluster(const Cluster& cluster) {
  check_figure("gpu.", "memory_bytes", static_cast<double>(cluster.gpu.memory_bytes), 1);
  check_figure("gpu.", "multiprocessors", cluster.gpu.multiprocessors, 1);
  check_figures("gpu.", cluster.gpu, kGpuFigures);
  check_figures("framework.", cluster.framework, kFrameworkFigures);
  check_figure("host.", "gpus", cluster.host.gpus, 1);
  check_figures("host.", cluster.host, kHostFigures);
  check_figure("", "collective_launch_us", cluster.collective_launch_us, 0);
  if (cluster.levels.empty() || cluster.levels.back().gpus != 0) {
    throw InputError("the last of the levels must join every GPU; leave out its \"gpus\"");
  }
  int inner = 1;
  for (int index = 0; index < count(cluster.levels); ++index) {
    const NetworkLevel& level = cluster.levels[index];
    check_figures(fmt::format("levels[{}].", index), level, kLevelFigures);
    check_figures(fmt::format("levels[{}].tuning.", index), level.tuning, kTuningFigures);
    if (index + 1 == count(cluster.levels)) break;
    if (level.gpus < inner || level.gpus % inner != 0) {
      throw InputError("levels[{}].gpus is {}; make it a multiple of {}", index, level.gpus, inner);
    }
    inner = level.gpus;
  }
}

}  // namespace dtplan
