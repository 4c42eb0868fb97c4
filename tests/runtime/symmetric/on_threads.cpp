// Runs the symmetric-memory kernels' own source on CPU threads against a plain reference. It is built twice,
// once under ThreadSanitizer. The argument is the number of seeds.
#include <cstdio>

#include "runtime/comm/thread_group.h"
#include "runtime/symmetric/cpu_device.h"
#include "tests/runtime/symmetric/rig.h"

namespace {

using namespace dtplan;
using namespace dtplan::runtime;

constexpr int64_t kScale = 400;
constexpr Nanoseconds kTimeout = 60'000'000'000;

int run(int world, bool spins, int seeds) {
  const auto heaps = symmetric::HostHeaps::allocate(world, test::Rig::bytes_for(kScale));
  int ran = 0;
  ThreadGroup(world, kTimeout).run([&](Bootstrap& bootstrap) {
    // Ranks have grids of different shapes, and tiles so small that these messages have many.
    const int rank = bootstrap.rank();
    const symmetric::CpuGrid grid{1 + (rank + world) % 3, {1 + (rank + 1) % 3, 2, 32, spins}};
    const auto communicator = symmetric::open_on_cpu(heaps, bootstrap, kTimeout, grid);
    test::Bytes outside(test::Rig::bytes_for(kScale));
    const int scenarios =
        test::run_scenarios(*communicator, world, outside.data(), kScale, 1000 * world + 500 * spins, seeds);
    if (rank == 0) ran = scenarios;
  });
  return ran;
}

}  // namespace

int main(int argc, char** argv) {
  const int seeds = argc > 1 ? std::stoi(argv[1]) : 4;
  try {
    for (int world = 1; world <= 8; ++world) {
      const int spinning = run(world, true, seeds), stepping = run(world, false, (seeds + 3) / 4);
      fmt::print("{} ranks: {} scenarios meeting in the kernels, {} on the host\n", world, spinning,
                 stepping);
    }
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
  return 0;
}
