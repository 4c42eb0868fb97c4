#include "runtime/host/memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <limits>
#include <optional>
#include <set>
#include <sstream>

#include "planner/base/text.h"
#include "planner/plan/memory_profile.h"

namespace dtplan::runtime {
namespace {

namespace fs = std::filesystem;

/// The names that a version of cgroups gives to its memory controller and its files.
struct CgroupVersion {
  std::string_view filesystem, controller, limit, usage, stat_prefix;
};
constexpr std::array<CgroupVersion, 2> kCgroupVersions = {
    {{"cgroup2", "", "memory.max", "memory.current", ""},
     {"cgroup", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}}};

/// The number on the line that starts with `key`.
std::optional<double> figure_in(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string word; file >> word; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (double figure = 0; word == key && file >> figure) return figure;
  }
  return std::nullopt;
}

bool lists(std::string_view list, std::string_view item) {
  return list == item || std::ranges::count(split(list, ','), item) > 0;
}

/// From a line "ID:CONTROLLERS:PATH".
std::optional<fs::path> own_cgroup(const fs::path& root, const CgroupVersion& version) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (lists(controllers, version.controller)) return path;
  }
  return std::nullopt;
}

/// The folders of this process's cgroup and of those above it. A scheduler sets a job's limit several levels
/// above its tasks, and a container may see only a subtree, mounted as if it were the whole.
std::vector<fs::path> enclosing_cgroups(const fs::path& root, const CgroupVersion& version) {
  const std::optional<fs::path> own = own_cgroup(root, version);
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  // ID PARENT DEVICE SUBTREE MOUNT_POINT ... - FILESYSTEM SOURCE OPTIONS
  for (std::string line; own && std::getline(mounts, line);) {
    std::istringstream text(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(text), {});
    if (fields.size() < 10 || fields.end()[-3] != version.filesystem ||
        !(version.controller.empty() || lists(fields.back(), version.controller)))
      continue;
    const fs::path below = own->lexically_relative(fields[3]);
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / fs::path(fields[4]).relative_path());
    for (const fs::path& part : below) folders.push_back(folders.back() / part);
  }
  return folders;
}

/// Its limit, less what it uses. The page cache does not count as used, since the kernel drops it first.
double room_in(const fs::path& cgroup, const CgroupVersion& version) {
  double limit = 0;
  if (!(std::ifstream(cgroup / version.limit) >> limit)) return std::numeric_limits<double>::infinity();
  double used = 0;
  std::ifstream(cgroup / version.usage) >> used;
  for (const char* cache : {"active_file", "inactive_file"})
    used -= figure_in(cgroup / "memory.stat", std::string(version.stat_prefix) + cache).value_or(0);
  return limit - std::clamp(used, 0.0, limit);
}

}  // namespace

double host_bytes_to_run(const Program& program) {
  // CPU kernels are not fused, and copy what a GPU would view. A few wide copies of an op's largest inner
  // value (attention's scores) exist at once.
  constexpr double kBytesAnInnerElement = 24;
  constexpr double kViewCopies = 1.5;
  double largest_inner = 0;
  std::set<const ShardedBody*> seen;
  for (const Program::Command& command : program.commands) {
    const ShardedBody* sharded = command.sharded.get();
    if (sharded == nullptr || !seen.insert(sharded).second) continue;
    const Body& body = program.graph().nodes[command.as<Instruction::Op>()->node].body();
    for (size_t value = 0; value < body.equations.size(); ++value) {
      const Shape local =
          local_shape(body.equations[value].type.shape, sharded->values[value].made, program.mesh);
      largest_inner = std::max(largest_inner, static_cast<double>(element_count(local)));
    }
  }
  return program.mesh.gpu_count() *
         (kViewCopies * static_cast<double>(std::ranges::max(padded_peaks(program))) +
          kBytesAnInnerElement * largest_inner);
}

double available_node_bytes(const fs::path& root) {
  const double installed =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  double available = 1024 * figure_in(root / "proc/meminfo", "MemAvailable:").value_or(installed / 1024);
  for (const CgroupVersion& version : kCgroupVersions) {
    for (const fs::path& cgroup : enclosing_cgroups(root, version))
      available = std::min(available, room_in(cgroup, version));
  }
  return available;
}

double available_host_bytes(int processes) {
  const double share = available_node_bytes() / processes;
  rlimit limit{};
  return ::getrlimit(RLIMIT_AS, &limit) == 0 ? std::min(share, static_cast<double>(limit.rlim_cur)) : share;
}

}  // namespace dtplan::runtime
