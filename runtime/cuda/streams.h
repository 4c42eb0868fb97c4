#pragma once

#include <cuda_runtime_api.h>

#include "runtime/gpu/device/device.h"

namespace dtplan::runtime::cuda {

inline void require_success(cudaError_t status, std::string_view doing) {
  if (status != cudaSuccess)
    throw MachineError("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

struct Streams {
  cudaStream_t compute = nullptr, communication = nullptr, network = nullptr;

  cudaStream_t operator[](gpu::Stream stream) const {
    return stream == gpu::Stream::compute   ? compute
           : stream == gpu::Stream::network ? network
                                            : communication;
  }
};

/// A Routine whose start() is `work(tensors, workspace, stream)`.
template <class Work>
std::unique_ptr<gpu::Routine> routine_of(const Streams& streams, int64_t workspace_bytes, Work work) {
  class Wrapped : public gpu::Routine {
   public:
    Wrapped(const Streams& streams, int64_t bytes, Work work)
        : streams_(streams), bytes_(bytes), work_(std::move(work)) {}
    int64_t workspace_bytes() const override { return bytes_; }
    void start(std::span<const gpu::Memory> tensors, gpu::Memory workspace, gpu::Stream stream) override {
      work_(tensors, workspace, streams_[stream]);
    }

   private:
    Streams streams_;
    int64_t bytes_;
    Work work_;
  };
  return std::make_unique<Wrapped>(streams, workspace_bytes, std::move(work));
}

using Tensors = std::span<const gpu::Memory>;

}  // namespace dtplan::runtime::cuda
