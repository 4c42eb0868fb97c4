#pragma once

#include <cuda_runtime_api.h>

#include "runtime/symmetric/device.h"

namespace dtplan::runtime::cuda {

constexpr int kSymmetricThreads = 512;
constexpr int kSymmetricBlocksAnSm = 2;  ///< At least this many are resident.

/// Loading a kernel at its first launch may wait for the whole GPU, and so for a kernel that waits for it.
cudaError_t load_symmetric_kernels();
cudaError_t launch_symmetric(const kernels::symmetric::Context& context, const symmetric::Kernel& kernel,
                             int blocks, cudaStream_t stream);

}  // namespace dtplan::runtime::cuda
