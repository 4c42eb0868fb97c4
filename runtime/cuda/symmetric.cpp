#include "runtime/cuda/symmetric.h"

#include "runtime/cuda/symmetric_heaps.h"
#include "runtime/cuda/symmetric_kernels.h"

namespace dtplan::runtime::cuda {
namespace {

/// Blocks that spin keep their SMs from compute. These have 2 MiB of loads in flight, which is enough for
/// NVLink.
constexpr int kMaxSpinningBlocks = 64;
/// Copies do not spin, so they may fill the GPU several times over.
constexpr int kCopyBlocksAnSm = 8;

class CudaDevice : public symmetric::Device {
 public:
  CudaDevice(Bootstrap& bootstrap, cudaStream_t stream, int64_t bytes)
      : stream_(stream), mapped_(bootstrap, bytes, stream) {
    heaps = mapped_.starts();
    heap_table = mapped_.table();
    heap_bytes = bytes;
    int multiprocessors = 0;
    check_symmetric(cudaGetDevice(&device_), "find the current GPU");
    check_symmetric(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device_),
                    "count the GPU's multiprocessors");
    const bool spins = !mapped_.some_share_a_gpu();
    const int copy_blocks = kCopyBlocksAnSm * multiprocessors;
    geometry = {spins ? std::min(kMaxSpinningBlocks, multiprocessors) : copy_blocks, copy_blocks,
                kSymmetricThreads * kernels::symmetric::kVectorBytes, spins};
    check_symmetric(load_symmetric_kernels(), "load the symmetric-memory kernels");
    check_symmetric(cudaStreamCreateWithFlags(&side_stream_, cudaStreamNonBlocking), "create a stream");
  }
  /// The caller's stream may be gone by now, so this does not wait for it; freeing the heap does.
  ~CudaDevice() override { cudaStreamDestroy(side_stream_); }
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;

  void launch(const kernels::symmetric::Context& context, const symmetric::Kernel& kernel,
              int blocks) override {
    check_symmetric(launch_symmetric(context, kernel, blocks, stream_), "launch a symmetric-memory kernel");
  }
  void finish() override { check_symmetric(cudaStreamSynchronize(stream_), "finish the GPU's work"); }
  void read(void* host, const std::byte* from, int64_t bytes) override { copy(host, from, bytes); }
  void write(std::byte* to, const void* host, int64_t bytes) override { copy(to, host, bytes); }

  uint64_t poll(uint64_t* word) override {
    uint64_t value = 0;
    copy(&value, word, sizeof value);
    return value;
  }

  void stop(int rank) noexcept override {
    int current = 0;
    cudaGetDevice(&current);
    cudaSetDevice(device_);
    const uint64_t stopped_by = rank + 1;
    for (std::byte* heap : heaps) {
      cudaMemcpyAsync(heap + offsetof(kernels::symmetric::Control, stopped_by), &stopped_by,
                      sizeof stopped_by, cudaMemcpyHostToDevice, side_stream_);
    }
    cudaStreamSynchronize(side_stream_);
    cudaSetDevice(current);
  }

 private:
  void copy(void* to, const void* from, int64_t bytes) {
    // A copy of pageable memory waits inside the driver, so it is begun only once nothing spins before it.
    finish();
    check_symmetric(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_),
                    "copy between host and GPU");
    finish();
  }

  cudaStream_t stream_;
  cudaStream_t side_stream_ = nullptr;
  int device_ = 0;
  MappedHeaps mapped_;
};

}  // namespace

std::unique_ptr<symmetric::Communicator> open_symmetric(Bootstrap& bootstrap, cudaStream_t stream,
                                                        const symmetric::Options& options) {
  const int64_t bytes = symmetric::heap_bytes_for(bootstrap.size(), options.heap_bytes);
  return std::make_unique<symmetric::Communicator>(std::make_unique<CudaDevice>(bootstrap, stream, bytes),
                                                   bootstrap, options.timeout);
}

}  // namespace dtplan::runtime::cuda
