#include "runtime/check/runnable.h"
#include "runtime/host/memory.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::test;

TEST_CASE("free memory is the least that the node and any enclosing cgroup leave") {
  struct Row {
    std::string why, cgroup, mounts;
    std::vector<std::pair<std::string, std::string>> files;
    double available;
  };
  const std::string unified =
      "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
  const Row row = GENERATE_REF(values<Row>({
      {"no limit", "0::/user\n", unified, {{"user/memory.max", "max\n"}}, 1024000},
      {"a job's limit is above its task, and its page cache is free",
       "0::/slurm/job_7/step_0/task_0\n",
       unified,
       {{"slurm/job_7/memory.max", "9000\n"},
        {"slurm/job_7/memory.current", "4000\n"},
        {"slurm/job_7/memory.stat", "anon 1000\nfile 3000\ninactive_file 2000\nactive_file 500\n"},
        {"slurm/job_7/step_0/task_0/memory.max", "max\n"},
        {"slurm/job_8/memory.max", "10\n"}},
       7500},
      {"version 1",
       "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n",
       "31 20 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
       "32 20 0:28 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n",
       {{"memory/memory.limit_in_bytes", "9223372036854771712\n"},
        {"memory/slurm/job_7/memory.limit_in_bytes", "8000\n"},
        {"memory/slurm/job_7/memory.usage_in_bytes", "3000\n"},
        {"memory/slurm/job_7/memory.stat", "inactive_file 0\ntotal_inactive_file 1000\n"}},
       6000},
      {"a container sees its own subtree as the whole",
       "4:memory:/docker/abc\n",
       "32 20 0:28 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
       {{"memory/memory.limit_in_bytes", "5000\n"}},
       5000},
      {"a container has a namespace", "0::/\n", unified, {{"memory.max", "2000\n"}}, 2000},
  }));
  CAPTURE(row.why);
  const ScratchFolder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    root.write(name, text);
  };
  write("proc/meminfo", "MemTotal: 4000 kB\nMemAvailable: 1000 kB\n");
  write("proc/self/cgroup", row.cgroup);
  write("proc/self/mountinfo", row.mounts);
  for (const auto& [name, text] : row.files) write("sys/fs/cgroup/" + name, text);
  CHECK(runtime::available_node_bytes(root / "") == row.available);
}

TEST_CASE("the processes of a node share its memory, and each holds an unsharded run") {
  const PlannedProgram planned = plan_on(model_from(R"j({
    "inputs": [{"name": "x", "shape": [1048576], "dtype": "float32", "placement": ["S(0)"]}],
    "ops": [{"op": "relu", "inputs": {"self": "x"}, "outputs": ["y"]}], "outputs": [{"name": "y"}]})j"),
                                         "x=8");
  CHECK(runtime::process_bytes_to_prove(planned.program, {8}) > 3 * 4 * 1048576);
  CHECK_NOTHROW(runtime::check_runnable(planned.program, {1}));
  CHECK_THROWS_WITH(runtime::check_runnable(planned.program, {1 << 24}),
                    says("in each of the node's 16777216 processes"));
}
