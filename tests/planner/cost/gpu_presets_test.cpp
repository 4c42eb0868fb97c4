#include "planner/cost/cluster.h"
#include "planner/cost/hardware/presets.h"
#include "tests/support/catch.h"

using namespace dtplan;

TEST_CASE("a preset holds the memory that CUDA reports") {
  const auto [name, gibibytes] = GENERATE(table<std::string, double>(
      {{"h100", 79.18}, {"h200", 139.8}, {"a100", 79.2}, {"b200", 178.35}, {"gb200", 184.0}}));
  const Cluster& preset = *std::ranges::find(cluster_presets(), name, &Cluster::name);
  CHECK(static_cast<double>(preset.gpu.memory_bytes) / 0x1p30 == Approx(gibibytes).margin(0.001));
}
