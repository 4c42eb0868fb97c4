#pragma once

#include <cuda_runtime_api.h>

#include "runtime/symmetric/device.h"

namespace dtplan::runtime::cuda {

/// A block scans its table of chunks at one entry a thread, so this is at least kMaxChunks.
constexpr int kSymmetricThreads = 512;
constexpr int kSymmetricBlocksAnSm = 2;  ///< At least this many are resident.

/// Loads all the kernels now. Lazy loading, at a kernel's first launch, may wait for the whole GPU, and so
/// deadlock with a running kernel that waits for that launch.
cudaError_t load_symmetric_kernels();
cudaError_t launch_symmetric(const kernels::symmetric::Context& context, const symmetric::Kernel& kernel,
                             int blocks, cudaStream_t stream);

}  // namespace dtplan::runtime::cuda
