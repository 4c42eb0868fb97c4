#include "runtime/host_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <set>

namespace dtplan::runtime {

double host_bytes_to_run(const Plan& plan, const Program& program) {
  // CPU kernels are not fused, and copy what a GPU would view. A few wide copies of an op's largest inner
  // value (attention's scores) exist at once.
  constexpr double kBytesAnInnerElement = 24;
  constexpr double kViewCopies = 1.5;
  double largest_inner = 0;
  std::set<const ShardedBody*> seen;
  for (size_t index = 0; index < program.commands.size(); ++index) {
    const ShardedBody* sharded = program.commands[index].sharded.get();
    if (sharded == nullptr || !seen.insert(sharded).second) continue;
    const Body& body = plan.graph().nodes[plan.instructions[index].as<Instruction::Op>()->node].body();
    for (size_t value = 0; value < body.steps.size(); ++value) {
      const Shape local = local_shape(body.steps[value].type.shape, sharded->values[value].made, plan.mesh);
      largest_inner = std::max(largest_inner, static_cast<double>(element_count(local)));
    }
  }
  return plan.mesh.rank_count() * (kViewCopies * static_cast<double>(program.summary.peak_memory_bytes) +
                                   kBytesAnInnerElement * largest_inner);
}

double available_host_bytes() {
  double available =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  std::ifstream meminfo("/proc/meminfo");
  for (std::string key; meminfo >> key; meminfo.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (double kib = 0; key == "MemAvailable:" && meminfo >> kib) available = kib * 1024;
  }
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double limit = 0; std::ifstream(path) >> limit) available = std::min(available, limit);
  }
  if (rlimit limit{}; ::getrlimit(RLIMIT_AS, &limit) == 0)
    available = std::min(available, static_cast<double>(limit.rlim_cur));
  return available;
}

}  // namespace dtplan::runtime
