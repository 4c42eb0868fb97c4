#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime::cuda {

/// Every rank of the world calls this, from its own thread or process, with its GPU current. It allocates the
/// heap and maps the peers': through peer access within a process, and CUDA IPC between processes. If some
/// rank cannot, all throw a MachineError.
///
/// CUDA does not promise that one rank's kernel runs while another's waits for it on the same GPU. So if any
/// two ranks share one, no kernel spins, and the ranks meet through `bootstrap` between launches.
std::unique_ptr<symmetric::Communicator> open_symmetric(Bootstrap& bootstrap, cudaStream_t stream,
                                                        const symmetric::Options& options);

}  // namespace dtplan::runtime::cuda
