#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "runtime/cuda/streams.h"
#include "runtime/gpu/device/work.h"

/// What NVIDIA's libraries do for a device. One that the build lacks gives null.
namespace dtplan::runtime::cuda {

/// A library's handle, made on first use and shared by a device's routines.
using Handle = std::shared_ptr<void>;

// cublas.cpp
std::unique_ptr<gpu::Routine> prepare_gemm(const gpu::Gemm& gemm, const Streams& streams, Handle& handle);
std::unique_ptr<gpu::Routine> prepare_plain_gemm(const gpu::Gemm& gemm, const Streams& streams,
                                                 Handle& handle);

// cub.cpp
std::unique_ptr<gpu::Routine> prepare_total(const gpu::Total& total, const Streams& streams);
std::unique_ptr<gpu::Routine> prepare_scan(const gpu::RowScan& scan, const Streams& streams);
std::unique_ptr<gpu::Routine> prepare_sort(const gpu::TripleSort& sort, const Streams& streams);

// cudnn.cpp
std::unique_ptr<gpu::Routine> prepare_attention(const gpu::Attention& work, const Streams& streams,
                                                Handle& handle);
std::unique_ptr<gpu::Routine> prepare_convolution(const gpu::Convolution& work, const Streams& streams,
                                                  Handle& handle);
/// Empty without the library.
std::string cudnn_version();

// nccl.cpp
std::unique_ptr<gpu::Transport> connect_nccl(Bootstrap& ranks, const gpu::TransportSetup& setup,
                                             const Streams& streams);
std::string nccl_version();
/// Asks NCCL to start all communicators' kernels on a GPU in the order of the calls, and says whether it
/// will. It sets an environment variable, so call it before any thread or communicator starts.
bool order_nccl_launches();

// kernel_cache.cpp: generated kernels, compiled by NVRTC.
/// A cubin for sm_`architecture`, or PTX if this NVRTC is older than that GPU.
std::string compile_kernels(const std::vector<gpu::Kernel>& kernels, int architecture);

/// Parallel to `kernels`. Those that no rank of this process has asked for before are compiled, on all cores.
std::vector<cudaKernel_t> load_kernels(const std::vector<gpu::Kernel>& kernels, int architecture);

}  // namespace dtplan::runtime::cuda
