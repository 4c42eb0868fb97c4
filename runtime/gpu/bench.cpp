#include "runtime/gpu/bench.h"

#include <unistd.h>

#include <algorithm>
#include <array>

namespace dtplan::runtime::gpu {
namespace {

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

BenchReport bench(Driver& driver, const BenchOptions& options) {
  BenchReport result;
  on_every_rank(driver, options.ranks, options.crew, [&](const Seat& seat) {
    BenchReport report{driver.versions(), {}, seat.gpus, {}, {}};
    for (const std::string& text :
         seat.ranks.all_gather(seat.ranks.everyone(), host_name() + "\n" + seat.device.name(), "start-up"))
      report.ranks.push_back({text.substr(0, text.find('\n')), text.substr(text.find('\n') + 1)});
    std::vector<TransportKind> transports = {seat.choose(options.transport)};
    const bool is_one_node =
        std::ranges::count(report.ranks, report.ranks[0].host, &BenchReport::Rank::host) == options.ranks;
    if (options.transport == TransportKind::automatic && transports[0] == TransportKind::nccl && is_one_node)
      transports.push_back(TransportKind::symmetric);
    for (const TransportKind transport : transports) {
      if (options.collectives.empty()) break;
      for (CollectiveSweep& sweep : sweep_collectives(seat, transport, options))
        report.sweeps.push_back(std::move(sweep));
    }
    seat.barrier("the end of the collectives");
    if (seat.ranks.rank() > 0) return;
    report.kernels = time_kernels(seat, options);
    result = std::move(report);
  });
  return result;
}

}  // namespace dtplan::runtime::gpu
