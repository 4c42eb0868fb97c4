#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "runtime/gpu/device/work.h"

/// Generated kernels, compiled by NVRTC for the GPU at hand.
namespace dtplan::runtime::cuda {

/// A cubin for sm_`architecture`, or PTX if this NVRTC is older than that GPU.
std::string compile_kernels(const std::vector<gpu::Kernel>& kernels, int architecture);

/// Parallel to `kernels`. Those that no rank of this process has asked for before are compiled, on all cores.
std::vector<cudaKernel_t> load_kernels(const std::vector<gpu::Kernel>& kernels, int architecture);

}  // namespace dtplan::runtime::cuda
