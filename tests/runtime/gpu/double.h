#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "runtime/gpu/device/device.h"

/// A stand-in for CUDA that computes on the host. Its streams are as lazy and as unfair as CUDA's may be, so
/// a missing wait gives wrong values; and whatever is asked of it must lie within the buffers that it names.
namespace dtplan::test {

/// One of a rank's streams, as the fake NCCL sees it.
struct FakeStream {
  bool is_broken = false;
  bool has_started = false;  ///< A collective.
  /// Each is tried until it returns true.
  std::deque<std::function<bool()>> tasks;
  std::vector<runtime::gpu::Memory> inputs, outputs;  ///< Of the bucket that is being started.
  std::vector<std::string>* nccl_calls = nullptr;     ///< The device's.
};

/// What the fake NCCL gives as its version, if not 0.
inline int fake_nccl_version = 0;

class FakeDriver : public runtime::gpu::Driver {
 public:
  int gpus = 8;
  runtime::gpu::Stream favoured =
      runtime::gpu::Stream::compute;  ///< The others run only when this one cannot.
  int64_t memory_bytes = int64_t{1} << 40;
  int stuck_gpu = -1;   ///< Its streams stop at their first collective.
  int broken_gpu = -1;  ///< NCCL reports an asynchronous error there, once a collective has started.
  bool has_cudnn = true;
  bool has_peer_access = true;  ///< Symmetric memory needs it.

  /// By GPU, once its device is closed.
  std::map<int, std::vector<std::string>> nccl_calls;
  std::map<int, int> collective_streams;  ///< How many streams had collectives.
  std::vector<runtime::gpu::Work> prepared;
  std::mutex mutex;

  int device_count() override { return gpus; }
  bool has_nccl() const override;
  bool overlaps_communicators() const override { return orders_launches_; }
  std::string versions() const override { return "a test double"; }
  std::unique_ptr<runtime::gpu::Device> open(int index) override;
  std::string cross_compile(const std::vector<runtime::gpu::Kernel>& kernels, int architecture) override;

 private:
  static bool order_launches();
  bool orders_launches_ = order_launches();
};

}  // namespace dtplan::test
