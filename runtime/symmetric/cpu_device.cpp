#include "runtime/symmetric/cpu_device.h"

#include <sys/mman.h>

#include <cstring>
#include <deque>

#include "runtime/symmetric/cpu_block.h"

namespace dtplan::runtime::symmetric {
namespace {

/// Runs each kernel to its end as it is launched.
class CpuDevice : public Device {
 public:
  CpuDevice(const HostHeaps& host, const CpuGrid& grid) : threads_(grid.threads) {
    geometry = grid.geometry;
    heaps = host.starts;
    heap_table = heaps.data();
    heap_bytes = host.bytes;
  }

  void launch(const kernel::Context& context, const Kernel& kernel, int blocks) override {
    std::visit([&](const auto& chosen) { run_grid(context, chosen, blocks); }, kernel);
  }
  void finish() override {}
  void read(void* host, const std::byte* from, int64_t bytes) override {
    std::copy_n(from, bytes, static_cast<std::byte*>(host));
  }
  void write(std::byte* to, const void* host, int64_t bytes) override {
    std::copy_n(static_cast<const std::byte*>(host), bytes, to);
  }
  uint64_t poll(uint64_t* word) override { return CpuBlock::acquire(*word); }
  void stop(int rank) noexcept override {
    for (std::byte* heap : heaps)
      CpuBlock::claim(reinterpret_cast<kernel::Control*>(heap)->stopped_by, rank + 1);
  }

 private:
  template <class Chosen>
  void run_grid(const kernel::Context& context, const Chosen& chosen, int blocks) const {
    std::deque<CpuBlock::Common> commons;
    for (int index = 0; index < blocks; ++index) commons.emplace_back(threads_);
    std::vector<typename Chosen::Shared> shared(blocks);
    const auto run_thread = [&](int id) {
      CpuBlock block(commons[id / threads_], id % threads_, id / threads_, blocks);
      kernel::run_kernel(block, context, chosen, shared[block.index()]);
    };
    std::vector<std::jthread> others;
    for (int id = 1; id < blocks * threads_; ++id) others.emplace_back(run_thread, id);
    run_thread(0);
  }

  int threads_;
};

}  // namespace

HostHeaps HostHeaps::allocate(int ranks, int64_t buffer_bytes) {
  HostHeaps heaps{{}, heap_bytes_for(ranks, buffer_bytes), nullptr};
  const int64_t total = checked_mul(heaps.bytes, ranks);
  void* memory =
      ::mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw MachineError("cannot reserve {} for the symmetric heaps of {} ranks; use another --transport",
                       format_bytes(total), ranks);
  }
  heaps.owner = {memory, [total](void* mapped) { ::munmap(mapped, total); }};
  for (int rank = 0; rank < ranks; ++rank)
    heaps.starts.push_back(static_cast<std::byte*>(memory) + rank * heaps.bytes);
  return heaps;
}

std::unique_ptr<Communicator> open_on_cpu(const HostHeaps& heaps, Bootstrap& bootstrap, Nanoseconds timeout,
                                          const CpuGrid& grid) {
  return std::make_unique<Communicator>(std::make_unique<CpuDevice>(heaps, grid), bootstrap, timeout);
}

}  // namespace dtplan::runtime::symmetric
