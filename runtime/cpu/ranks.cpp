#include "runtime/cpu/ranks.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "planner/base/parallel.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/dealing.h"

namespace dtplan::runtime::cpu {

MeshRun run_on_threads(const Plan& plan, const Program& program, const std::vector<Array>& inputs,
                       uint64_t seed, const Observer& observer) {
  const int ranks = plan.mesh.rank_count();
  if (std::ranges::any_of(plan.graph().nodes, [](const Node& node) {
        return node.body().contains<prim::Contract>() || node.body().contains<prim::Linalg>() ||
               node.body().contains<prim::Custom>();
      }))
    load_blas();
  std::vector<std::vector<Array>> shards(ranks, std::vector<Array>(inputs.size()));
  parallel_for(ranks, available_threads(), [&](int rank) {
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (inputs[input].storage)
        shards[rank][input] = deal(inputs[input], plan.inputs[input], plan.mesh, rank);
    }
  });

  MeshRun run{std::vector<RankResult>(ranks)};
  Transport transport(ranks);
  std::vector<std::exception_ptr> failures(ranks);
  const auto act_as = [&](int rank) {
    try {
      CpuBackend backend(rank, transport);
      run.ranks[rank] = execute(plan, program, rank, backend, std::move(shards[rank]), seed, observer);
    } catch (const Aborted&) {  // NOLINT(bugprone-empty-catch): the rank that failed has the reason.
    } catch (...) {
      failures[rank] = std::current_exception();
      transport.abort();
    }
  };
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  try {
    for (int rank = 1; rank < ranks; ++rank) threads.emplace_back(act_as, rank);
    act_as(0);
  } catch (const std::system_error& error) {
    failures[0] = std::make_exception_ptr(MachineError(
        "cannot start a thread for each of {} ranks ({}); use a smaller mesh", ranks, error.what()));
    transport.abort();
  }
  for (std::thread& thread : threads) thread.join();
  run.wall_time = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
  return run;
}

}  // namespace dtplan::runtime::cpu
