#include <thread>

#include "runtime/check/comparison.h"
#include "runtime/check/inputs.h"
#include "runtime/comm/thread_group.h"
#include "runtime/cpu/ranks.h"
#include "runtime/symmetric/cpu_device.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

using namespace dtplan;
using namespace dtplan::runtime;
using namespace dtplan::test;
using symmetric::Communicator;

namespace {

constexpr Nanoseconds kBrief = 50'000'000;

void on_ranks(int ranks, Nanoseconds timeout, bool spins, const std::function<void(Communicator&)>& act) {
  const auto heaps = symmetric::HostHeaps::allocate(ranks, 4096);
  ThreadGroup(ranks, timeout).run([&](Bootstrap& bootstrap) {
    const auto communicator = symmetric::open_on_cpu(heaps, bootstrap, timeout, {2, {2, 2, 32, spins}});
    act(*communicator);
    communicator->check();
  });
}

}  // namespace

TEST_CASE("a rank that never comes is named, with the collective") {
  const bool spins = GENERATE(true, false);
  CHECK_THROWS_WITH(on_ranks(2, kBrief, spins,
                             [](Communicator& comm) {
                               comm.set_label("step 7");
                               if (comm.rank() != 1) comm.barrier({0, 1});
                             }),
                    says("barrier in step 7 timed out: rank 0 waited 50.00 ms for rank 1"));
  CHECK_THROWS_WITH(on_ranks(2, kBrief, spins,
                             [](Communicator& comm) {
                               auto* signal = reinterpret_cast<uint64_t*>(comm.allocate(8));
                               if (comm.rank() == 0)
                                 comm.put_with_signal({comm.allocate(0), 0}, signal, 6, 1);
                               if (comm.rank() == 1) comm.wait_for_signal(signal, 5, 0);
                             }),
                    says("wait_for_signal timed out: rank 1 waited 50.00 ms for rank 0"));
}

TEST_CASE("a rank that fails ends the others' waits, and its reason is the one reported") {
  const bool spins = GENERATE(true, false);
  CHECK_THROWS_WITH(on_ranks(4, kDefaultTimeout, spins,
                             [](Communicator& comm) {
                               if (comm.rank() == 2) throw InputError("the reason");
                               for (int again = 0; again < 3; ++again) comm.barrier({0, 1, 2, 3});
                             }),
                    "the reason");
}

TEST_CASE("teams follow the mesh's axes") {
  const Mesh mesh = Mesh::parse("dp=2,tp=3");
  std::vector<float> sums(6);
  on_ranks(6, kDefaultTimeout, true, [&](Communicator& comm) {
    const auto mine = static_cast<float>(comm.rank());
    comm.all_reduce(comm.team(mesh, axis_bit(0)), reinterpret_cast<const std::byte*>(&mine),
                    reinterpret_cast<std::byte*>(&sums[comm.rank()]), 1, DType::float32);
  });
  CHECK(sums == std::vector<float>{3, 5, 7, 3, 5, 7});
}

TEST_CASE("a communicator refuses wrong calls before it launches anything") {
  const auto heaps = symmetric::HostHeaps::allocate(2, 4096);
  ThreadGroup ranks(2);
  const auto opened = symmetric::open_on_cpu(heaps, ranks.member(0), kBrief);
  Communicator& comm = *opened;
  std::byte* first = comm.allocate(100);
  std::byte* second = comm.allocate(100);
  comm.free(first);
  CHECK(comm.allocate(1000) > second);
  CHECK(comm.allocate(60) == first);
  std::array<std::byte, 64> outside{};
  std::array<int64_t, 4> table{};
  const symmetric::Tile tile{second, 2, 2, 4};
  const symmetric::Rows rows{second, 4, 8};
  CHECK_THROWS_WITH(comm.allocate(INT64_MAX), says("has no room"));
  CHECK_THROWS_WITH(comm.free(second + 1), says("did not give out"));
  CHECK_THROWS_WITH(comm.put({outside.data(), 8}, 1), says("not in the symmetric heap"));
  CHECK_THROWS_WITH(comm.get({second, 1 << 20}, 1), says("not in the symmetric heap"));
  CHECK_THROWS_WITH(comm.put({second, 8}, -1), says("outside the world of 2"));
  CHECK_THROWS_WITH(comm.barrier({1}), says("a group that it is not in"));
  CHECK_THROWS_WITH(comm.barrier({0, 0}), says("names rank 0 twice"));
  CHECK_THROWS_WITH(comm.barrier(Group(65)), says("at most 64"));
  CHECK_THROWS_WITH(comm.broadcast({0, 1}, {second, 8}, 2), says("root 2"));
  CHECK_THROWS_WITH(comm.all_to_all({0, 1}, {second, 7}, outside.data()), says("cannot split 7 bytes"));
  CHECK_THROWS_WITH(comm.all_to_all_vdev_2d({0, 1}, rows, rows, table.data(), table.data(), 257),
                    says("from 1 to 256"));
  CHECK_THROWS_WITH(comm.all_to_all_vdev_2d({0, 1}, rows, rows, table.data(), table.data(), 1, 0),
                    says("cannot align"));
  CHECK_THROWS_WITH(comm.multi_root_tile_reduce({0, 1}, {tile, tile}, tile, {1, 1}, DType::float32),
                    says("root 1 twice"));
  CHECK_THROWS_WITH(comm.tile_reduce({0, 1}, tile, {second, 2, 3, 4}, 0, DType::float32),
                    says("into one of 2 x 3"));
  CHECK_THROWS_WITH(comm.all_reduce({0, 1}, second, first, 2, DType::int32, {Reduction::avg}),
                    says("int32 has no avg"));
}

TEST_CASE("plans give the same values, and move the same bytes, on either CPU transport") {
  const uint64_t seed = GENERATE(range(0, 24));
  CAPTURE(seed);
  Dice dice(seed);
  const PlannedProgram planned =
      plan_on(random_model(dice, 8), dice.among(std::vector<std::string>{"x=2,y=3", "x=4", "x=2,y=2,z=2"}),
              "random", seed);
  const auto& [plan, program] = planned;
  const std::vector<Array> inputs = gather_inputs(plan, {}, {}, seed);
  const cpu::MeshRun messages = cpu::run_on_threads(program, inputs, seed);
  const cpu::MeshRun kernels = cpu::run_on_threads(program, inputs, seed, {}, {.symmetric = true});
  for (int rank = 0; rank < plan.mesh.rank_count(); ++rank) {
    CHECK(kernels.ranks[rank].bytes_received == messages.ranks[rank].bytes_received);
    for (size_t output = 0; output < plan.outputs.size(); ++output) {
      const Array& wanted = messages.ranks[rank].outputs[output];
      CHECK(compare(kernels.ranks[rank].outputs[output], wanted, {1e-4, 1 + largest_finite_magnitude(wanted)})
                .complaint.empty());
    }
  }
}

TEST_CASE("a CPU rank that stalls is named, with the collective, on either transport") {
  const bool symmetric = GENERATE(false, true);
  const Model model = model_from(R"json({"format": "dtplan.graph/1",
    "inputs": [{"name": "x", "shape": [1000000], "dtype": "float32", "placement": ["S(0)"]}],
    "ops": [{"op": "abs", "inputs": {"self": "x"}, "outputs": ["a"]},
            {"op": "sum", "inputs": {"self": "a"}, "outputs": ["y"]}],
    "outputs": [{"name": "y", "placement": ["R"]}]})json");
  const auto [plan, program] = plan_on(model, "tp=2");
  const Observer stall = [](int rank, int /*value*/, const Array& /*shard*/) {
    if (rank == 1) std::this_thread::sleep_for(std::chrono::nanoseconds(20 * kBrief));
  };
  CHECK_THROWS_WITH(
      cpu::run_on_threads(program, gather_inputs(plan, {}, {}, 0), 0, stall, {symmetric, kBrief}),
      says("all_reduce over tp timed out: rank 0 waited 50.00 ms for rank 1"));
}
