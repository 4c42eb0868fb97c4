#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>
#include <cuda/atomic>

#include "runtime/cuda/symmetric_kernels.h"

namespace dtplan::runtime::cuda {
namespace {

namespace kernel = kernels::symmetric;

/// The block of kernels/symmetric/protocol.h, on a GPU.
struct CudaBlock {
  static constexpr int kWarp = 32;
  using AcrossGpus = ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_system>;
  using WithinGpu = ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>;

  __device__ int thread() const { return threadIdx.x; }
  __device__ int threads() const { return kSymmetricThreads; }
  __device__ int index() const { return blockIdx.x; }
  __device__ int blocks() const { return gridDim.x; }
  __device__ void sync() const { __syncthreads(); }
  __device__ bool any(bool flag) const { return __syncthreads_or(flag) != 0; }

  __device__ int64_t scan(int64_t* values, int count) const {
    static_assert(kernel::kMaxChunks <= kSymmetricThreads);
    using Scan = cub::BlockScan<int64_t, kSymmetricThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    sync();
    int64_t value = thread() < count ? values[thread()] : 0, total = 0;
    Scan(storage).ExclusiveSum(value, value, total);
    if (thread() < count) values[thread()] = value;
    sync();
    return total;
  }

  /// A warp a row.
  __device__ void scan_rows(int64_t* values, int rows, int width, int64_t* totals) const {
    constexpr int kWarps = kSymmetricThreads / kWarp;
    using Scan = cub::WarpScan<int64_t>;
    __shared__ Scan::TempStorage storage[kWarps];
    const int warp = thread() / kWarp, lane = thread() % kWarp;
    sync();
    for (int row = warp; row < rows; row += kWarps) {
      int64_t before = 0;
      for (int column = lane; column - lane < width; column += kWarp) {
        int64_t value = column < width ? values[row * width + column] : 0, total = 0;
        Scan(storage[warp]).ExclusiveSum(value, value, total);
        if (column < width) values[row * width + column] = before + value;
        before += total;
        __syncwarp();
      }
      if (lane == 0) totals[row] = before;
    }
    sync();
  }

  __device__ uint64_t acquire(uint64_t& word) const {
    return AcrossGpus(word).load(::cuda::memory_order_acquire);
  }
  __device__ void release(uint64_t& word, uint64_t value) const {
    AcrossGpus(word).store(value, ::cuda::memory_order_release);
  }
  /// The last block's release, which has system scope, carries on what this acquired.
  __device__ uint64_t count(uint64_t& word) const {
    return WithinGpu(word).fetch_add(1, ::cuda::memory_order_acq_rel);
  }
  __device__ bool claim(uint64_t& word, uint64_t value) const {
    uint64_t unclaimed = 0;
    return WithinGpu(word).compare_exchange_strong(unclaimed, value, ::cuda::memory_order_relaxed);
  }

  __device__ int64_t now() const {
    int64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  }
  __device__ void pause(int64_t spins) const {
    constexpr int kEagerSpins = 256, kNap = 200;
    if (spins > kEagerSpins) __nanosleep(kNap);
  }
};

/// Both arguments hold tables that are indexed at run time; __grid_constant__ keeps them out of local memory.
template <class Kernel>
__global__ void __launch_bounds__(kSymmetricThreads, kSymmetricBlocksAnSm)
    symmetric_kernel(const __grid_constant__ kernel::Context context, const __grid_constant__ Kernel chosen) {
  __shared__ typename Kernel::Shared shared;
  CudaBlock block;
  kernel::run_kernel(block, context, chosen, shared);
}

template <class... Kernels>
cudaError_t load_all(const std::variant<Kernels...>* /*list*/) {
  for (const void* function : {reinterpret_cast<const void*>(symmetric_kernel<Kernels>)...}) {
    cudaFuncAttributes attributes{};
    if (const cudaError_t status = cudaFuncGetAttributes(&attributes, function); status != cudaSuccess)
      return status;
  }
  return cudaSuccess;
}

template <class Kernel>
cudaError_t launch(const kernel::Context& context, const Kernel& chosen, int blocks, cudaStream_t stream) {
  void* arguments[] = {const_cast<kernel::Context*>(&context), const_cast<Kernel*>(&chosen)};
  return cudaLaunchKernel(symmetric_kernel<Kernel>, blocks, kSymmetricThreads, arguments, 0, stream);
}

}  // namespace

cudaError_t load_symmetric_kernels() { return load_all(static_cast<const symmetric::Kernel*>(nullptr)); }

cudaError_t launch_symmetric(const kernel::Context& context, const symmetric::Kernel& kernel, int blocks,
                             cudaStream_t stream) {
  return std::visit([&](const auto& chosen) { return launch(context, chosen, blocks, stream); }, kernel);
}

}  // namespace dtplan::runtime::cuda
