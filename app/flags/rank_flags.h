#pragma once

#include <CLI/CLI.hpp>

#include <string>

#include "runtime/gpu/device/rank_pool.h"
#include "runtime/mpi/mpi.h"

namespace dtplan::app {

/// The flags that say where ranks run and how they talk.
struct RankFlags {
  int gpus = 0;
  std::string transport = "auto";
  double timeout_seconds = 120;

  void add_to(CLI::App& command, const std::string& gpus_help);

  Nanoseconds timeout() const { return static_cast<Nanoseconds>(timeout_seconds * 1e9); }
  runtime::gpu::TransportKind transport_kind() const;
  /// `world` may be null.
  runtime::gpu::RankPoolOptions pool(runtime::mpi::World* world) const;
};

/// Throws a MachineError that ends in `remedy` unless there is a GPU to use.
runtime::gpu::Driver& require_gpus(const std::string& remedy);

}  // namespace dtplan::app
