#pragma once

#include <memory>
#include <vector>

#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime::symmetric {

/// The heaps of all the ranks on this host. They must outlive every rank's communicator.
struct HostHeaps {
  std::vector<std::byte*> starts;  ///< Zeroed.
  int64_t bytes = 0;
  std::shared_ptr<void> owner;

  /// For ranks that are threads. A page costs nothing until it is written.
  static HostHeaps allocate(int ranks, int64_t buffer_bytes);
};

/// By default a kernel runs on the rank's own thread. Tests give it several blocks of several threads.
struct CpuGrid {
  int threads = 1;
  Geometry geometry{1, 1, 1 << 18, true};
};

std::unique_ptr<Communicator> open_on_cpu(const HostHeaps& heaps, Bootstrap& bootstrap, Nanoseconds timeout,
                                          const CpuGrid& grid = {});

}  // namespace dtplan::runtime::symmetric
