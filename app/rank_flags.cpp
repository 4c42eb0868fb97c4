#include "app/rank_flags.h"

namespace dtplan::app {

using runtime::gpu::TransportKind;

void RankFlags::add_to(CLI::App& command, const std::string& gpus_help) {
  command.add_option("--gpus", gpus, gpus_help)
      ->check(CLI::Range(1, 1 << 20).description(""))
      ->type_name("N");
  command.add_option("--transport", transport, "What carries the collectives")
      ->check(CLI::IsMember({"auto", "nccl", "symmetric"}));
  command
      .add_option("--timeout", timeout_seconds,
                  "How long a rank may wait for others before all are ended; by default 120")
      ->check(CLI::Range(1e-3, 1e6).description(""))
      ->check([](const std::string& text) {
        return text.find_first_of("nN") == std::string::npos ? "" : "it must be a number";
      })
      ->type_name("SECONDS");
}

TransportKind RankFlags::transport_kind() const {
  if (transport == "auto") return TransportKind::automatic;
  return transport == "nccl" ? TransportKind::nccl : TransportKind::symmetric;
}

runtime::gpu::CrewOptions RankFlags::crew(runtime::mpi::World* world) const {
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
