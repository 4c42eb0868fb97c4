#include "app/flags/rank_flags.h"

#include "app/flags/flag_values.h"

namespace dtplan::app {

using runtime::gpu::TransportKind;

void RankFlags::add_to(CLI::App& command, const std::string& gpus_help) {
  add_value(command, "--gpus", "N", gpus, gpus_help)->transform(count_between(1, 1 << 20));
  command.add_option("--transport", transport, "What carries the collectives")
      ->transform(CLI::IsMember({"auto", "nccl", "symmetric"}, CLI::ignore_case));
  add_value(command, "--timeout", "TIME", timeout_seconds,
            "How long a rank may wait for others before all are ended; by default 120s")
      ->transform(seconds_up_to(1e6));
}

TransportKind RankFlags::transport_kind() const {
  if (transport == "auto") return TransportKind::automatic;
  return transport == "nccl" ? TransportKind::nccl : TransportKind::symmetric;
}

runtime::gpu::RankPoolOptions RankFlags::pool(runtime::mpi::World* world) const {
  return {std::max(1, gpus), timeout(), world, world == nullptr ? 0 : world->local_rank()};
}

runtime::gpu::Driver& require_gpus(const std::string& remedy) {
  try {
    runtime::gpu::Driver& driver = runtime::gpu::cuda_driver();
    driver.device_count();
    return driver;
  } catch (const MachineError& error) {
    throw MachineError("{}; {}", error.what(), remedy);
  }
}

}  // namespace dtplan::app
