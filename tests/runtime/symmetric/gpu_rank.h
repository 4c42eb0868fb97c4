#pragma once

#include "runtime/cuda/symmetric.h"
#include "runtime/cuda/symmetric_heaps.h"
#include "runtime/cuda/symmetric_kernels.h"

namespace dtplan::test {

inline void must(cudaError_t status) { runtime::cuda::check_symmetric(status, "use the GPU"); }

/// A rank on GPU `rank % gpus`, with a heap and as many bytes outside it.
class GpuRank {
 public:
  GpuRank(runtime::Bootstrap& bootstrap, int gpus, int64_t bytes, Nanoseconds timeout) {
    must(cudaSetDevice(bootstrap.rank() % gpus));
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    must(cudaMalloc(reinterpret_cast<void**>(&outside), bytes));
    must(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, bootstrap.rank() % gpus));
    communicator = runtime::cuda::open_symmetric(bootstrap, stream, {bytes, timeout});
  }
  ~GpuRank() {
    communicator.reset();
    cudaFree(outside);
    cudaStreamDestroy(stream);
  }
  GpuRank(const GpuRank&) = delete;
  GpuRank& operator=(const GpuRank&) = delete;

  /// Spins although `sharers` ranks share the GPU, with grids so small that all are resident together. CUDA
  /// does not promise that this works, but only so can one GPU run the protocol; and the waits are bounded.
  void spin_among(int sharers) {
    runtime::symmetric::Geometry& geometry = communicator->device().geometry;
    geometry.spins = true;
    geometry.max_blocks = std::max(1, multiprocessors * runtime::cuda::kSymmetricBlocksAnSm / sharers - 1);
  }

  cudaStream_t stream = nullptr;
  std::byte* outside = nullptr;
  int multiprocessors = 0;
  std::unique_ptr<runtime::symmetric::Communicator> communicator;
};

/// Each prints a table.
void time_against_copies(int ranks, int gpus);
void time_small_all_to_alls(int ranks, int gpus);

}  // namespace dtplan::test
