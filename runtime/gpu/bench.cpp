#include "runtime/gpu/bench.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

namespace dtplan::runtime::gpu {
namespace {

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<BenchReport::Rank> ranks_of(const RankContext& context) {
  const std::vector<std::string> hosts =
      context.ranks.all_gather(context.ranks.everyone(), host_name(), "start-up");
  const std::vector<std::string> devices =
      context.ranks.all_gather(context.ranks.everyone(), context.device.name(), "start-up");
  const bool tells_nodes_apart = count(std::set(hosts.begin(), hosts.end())) == context.node_count();
  std::vector<BenchReport::Rank> ranks;
  for (int rank = 0; rank < count(hosts); ++rank)
    ranks.push_back(
        {hosts[rank] + (tells_nodes_apart ? "" : fmt::format("/{}", context.nodes[rank])), devices[rank]});
  return ranks;
}

/// Adds each part to the report as soon as it has been measured.
void measure(const RankContext& context, const BenchOptions& options, BenchReport& report) {
  report.ranks = ranks_of(context);
  report.gpus = context.gpus;
  report.memory_bytes = context.device.total_bytes();
  report.multiprocessors = context.device.multiprocessors();
  const TransportKind transport = context.choose(options.transport);
  if (!options.collectives.empty()) report.sweeps = sweep_collectives(context, transport, options);
  if (!options.collectives.empty() && options.transport == TransportKind::automatic &&
      transport == TransportKind::nccl && context.node_count() == 1) {
    try {
      for (CollectiveSweep& sweep : sweep_collectives(context, TransportKind::symmetric, options))
        report.sweeps.push_back(std::move(sweep));
    } catch (const TransportUnavailable& error) {
      report.left_out.push_back("symmetric memory was not timed: " + error.cause());
    }
  }
  context.barrier("the end of the collectives");
  if (context.ranks.rank() == 0) report.kernels = time_kernels(context, options);
}

}  // namespace

BenchReport bench(Driver& driver, const BenchOptions& options) {
  BenchReport report;
  report.versions = driver.versions();
  try {
    on_every_rank(driver, options.ranks, options.pool, [&](const RankContext& context) {
      BenchReport unused;
      measure(context, options, context.ranks.rank() == 0 ? report : unused);
    });
  } catch (const Error&) {
    if (report.sweeps.empty()) throw;
    report.failure = std::current_exception();
  }
  return report;
}

}  // namespace dtplan::runtime::gpu
