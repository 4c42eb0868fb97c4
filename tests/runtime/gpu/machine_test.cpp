#include <cstdlib>

#include "app/output/bench_results.h"
#include "app/output/gpu_results.h"
#include "planner/io/hardware/measurement_files.h"
#include "runtime/check/inputs.h"
#include "runtime/comm/thread_group.h"
#include "runtime/gpu/bench.h"
#include "tests/runtime/gpu/double.h"
#include "tests/runtime/gpu/support.h"
#include "tests/support/catch.h"

// What the backend makes of the machine that it finds: its NCCL, its links and its nodes.
using namespace dtplan;
using namespace dtplan::test;
using namespace dtplan::runtime::gpu;

namespace {

/// It has a collective inside a node, and one across nodes.
Trial gathers_on_nodes_of(int gpus) {
  Model model = one_op("clone", {"self:float32[4,4]@S(0),S(1)"});
  model.output_pins[0] = split_placement("R,R");
  PlanOptions options;
  options.strategy = "eager";
  options.cluster.levels.front().gpus = gpus;
  return {"", make_plan(model, Mesh::parse("x=2,y=2"), options)};
}

/// Runs `act` as four launched processes, of which each node has `per_node` and a GPU for each.
void as_processes(int per_node, const std::function<void(const RankPoolOptions&)>& act) {
  runtime::ThreadGroup(4).run([&](runtime::Bootstrap& world) {
    act({64, runtime::kDefaultTimeout, &world, world.rank() % per_node});
  });
}

/// One of several nodes, whose GPUs are its own.
class NodeDriver : public FakeDriver {
 public:
  explicit NodeDriver(const RankPoolOptions& pool) : first_(pool.world->rank() - pool.local_rank) {}
  std::unique_ptr<Device> open(int index) override { return FakeDriver::open(first_ + index); }
  bool overlaps_communicators() const override { return false; }

 private:
  int first_;
};

BenchOptions small_sweep(const RankPoolOptions& pool) {
  return {pool, 4, TransportKind::automatic, {MoveKind::all_gather}, 64, 256, 4, false, false};
}

}  // namespace

#ifdef DTPLAN_HAS_NCCL
TEST_CASE("two communicators are in flight only where NCCL orders their launches") {
  constexpr const char* kVariable = "NCCL_LAUNCH_ORDER_IMPLICIT";
  const auto [version, setting, streams] = GENERATE(
      table<int, std::string, int>({{22501, "", 1}, {22501, "1", 1}, {22602, "0", 1}, {22602, "", 2}}));
  CAPTURE(version, setting);
  setting.empty() ? ::unsetenv(kVariable) : ::setenv(kVariable, setting.c_str(), 1);
  fake_nccl_version = version;
  FakeDriver driver;
  fake_nccl_version = 0;
  const char* value = std::getenv(kVariable);
  CHECK((value == nullptr ? "" : std::string(value)) == (streams == 2 ? "1" : setting));
  ::unsetenv(kVariable);
  Model model = model_from(R"j({
    "inputs": [{"name": "a", "shape": [4], "dtype": "float32", "placement": ["S(0)", "R"]},
               {"name": "b", "shape": [4], "dtype": "float32", "placement": ["R", "S(0)"]}],
    "ops": [{"op": "add", "inputs": {"self": "a", "other": "b"}, "outputs": ["y"]}],
    "outputs": [{"name": "y", "placement": ["R", "R"]}]})j");
  CHECK(run_trial(driver, step_trial(model, "x=2,y=2", "auto", {}, 2)).ok());
  CHECK(driver.collective_streams[0] == streams);
}

TEST_CASE("bench keeps NCCL's results on a node with no peer access") {
  FakeDriver driver;
  driver.has_peer_access = false;
  const BenchReport report = bench(driver, small_sweep({8}));
  REQUIRE(report.sweeps.size() == 1);
  CHECK(report.sweeps[0].transport == "nccl");
  CHECK_FALSE(report.failure);
  CHECK_THAT(app::bench_text(report), says("# symmetric memory was not timed: peer access is not supported"));

  BenchOptions only_symmetric = small_sweep({8});
  only_symmetric.transport = TransportKind::symmetric;
  CHECK_THROWS_WITH(bench(driver, only_symmetric),
                    says("peer access is not supported; use --transport nccl"));
  CHECK_THROWS_WITH(bench(driver, small_sweep({2})), says("give each rank a GPU of its own"));
}

TEST_CASE("bench keeps its collectives when a later part fails") {
  FakeDriver driver;
  driver.memory_bytes = int64_t{1} << 20;
  BenchOptions options = small_sweep({8});
  options.products = true;
  const BenchReport report = bench(driver, options);
  CHECK(report.sweeps.size() == 2);
  REQUIRE(report.failure);
  CHECK_THROWS_AS(std::rethrow_exception(report.failure), MachineError);
}

TEST_CASE("calibrate finds the nodes that bench ran on, though they have one host name") {
  const int per_node = GENERATE(1, 2);
  BenchReport report;
  as_processes(per_node, [&](const RankPoolOptions& pool) {
    NodeDriver driver(pool);
    BenchReport mine = bench(driver, small_sweep(pool));
    if (pool.world->rank() == 0) report = std::move(mine);
  });
  const ScratchFolder folder;
  for (const std::string& text : {app::bench_json(report), app::bench_text(report)}) {
    const Measurements read = io::open_measurements({folder.write("bench", text).string()}, {});
    REQUIRE(read.sweeps.size() == 1);
    CHECK(read.sweeps[0].nodes == 4 / per_node);
    CHECK(read.memory_bytes == FakeDriver().memory_bytes);
  }
}

TEST_CASE("ranks must lie on the nodes as the plan has them") {
  const auto run = [](int planned_per_node, int per_node) {
    const PlannedProgram planned = gathers_on_nodes_of(planned_per_node).planned;
    std::string text;
    as_processes(per_node, [&](const RankPoolOptions& pool) {
      NodeDriver driver(pool);
      const GpuRun done = run_on_gpus(driver, planned.program, nullptr, {pool});
      if (pool.world->rank() == 0) text = app::gpu_times_text(planned.program, done.measurement);
    });
    return text;
  };
  CHECK_THAT(run(2, 2), !says("these times are not"));
  CHECK_THAT(run(2, 4), says("The plan is for 2 nodes and ran on 1"));
  CHECK_THROWS_WITH(run(8, 2), says("ranks 1 and 2 on one, but rank 1's node has 2") && says("mpirun -N 4"));
  CHECK_THROWS_WITH(run(2, 3), says("ranks 2 and 3 on one"));
}
#endif

TEST_CASE("threads that stand for several nodes say so") {
  FakeDriver driver;
  const RunReport report = run_trial(driver, gathers_on_nodes_of(2));
  CHECK(report.gpu->nodes == 1);
  CHECK(report.gpu->planned_nodes == 2);
}
