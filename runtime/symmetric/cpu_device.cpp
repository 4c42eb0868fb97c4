#include "runtime/symmetric/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstring>
#include <deque>
#include <thread>
#include <utility>

namespace dtplan::runtime::symmetric {
namespace {

/// The block of kernels/symmetric/protocol.h, made of threads.
class CpuBlock {
 public:
  /// What a block's threads have in common.
  struct Common {
    explicit Common(int count) : threads(count), barrier(count) {}
    int threads;
    std::barrier<> barrier;
    std::atomic<bool> flag = false;
    int64_t total = 0;
  };

  CpuBlock(Common& common, int thread, int index, int blocks)
      : common_(common), thread_(thread), index_(index), blocks_(blocks) {}

  int thread() const { return thread_; }
  int threads() const { return common_.threads; }
  int index() const { return index_; }
  int blocks() const { return blocks_; }

  void sync() {
    if (threads() > 1) common_.barrier.arrive_and_wait();
  }

  bool any(bool flag) {
    if (flag) common_.flag.store(true, std::memory_order_relaxed);
    sync();
    const bool result = common_.flag.load(std::memory_order_relaxed);
    sync();
    if (!result) return false;
    common_.flag.store(false, std::memory_order_relaxed);
    sync();
    return true;
  }

  int64_t scan(int64_t* values, int count) {
    scan_rows(values, 1, count, &common_.total);
    return common_.total;
  }

  void scan_rows(int64_t* values, int rows, int width, int64_t* totals) {
    sync();
    for (int row = thread_; row < rows; row += threads()) {
      int64_t total = 0;
      for (int at = row * width; at < (row + 1) * width; ++at)
        values[at] = std::exchange(total, total + values[at]);
      totals[row] = total;
    }
    sync();
  }

  static uint64_t acquire(uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
  static void release(uint64_t& word, uint64_t value) {
    std::atomic_ref(word).store(value, std::memory_order_release);
  }
  static uint64_t count(uint64_t& word) {
    return std::atomic_ref(word).fetch_add(1, std::memory_order_acq_rel);
  }
  static bool claim(uint64_t& word, uint64_t value) {
    uint64_t unclaimed = 0;
    return std::atomic_ref(word).compare_exchange_strong(unclaimed, value, std::memory_order_relaxed);
  }

  static int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  /// There may be more threads than cores, so a long wait sleeps.
  static void pause(int64_t spins) {
    constexpr int64_t kYields = 16, kLongestNap = 1000;
    if (spins < kYields) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(spins, kLongestNap)));
  }

 private:
  Common& common_;
  int thread_, index_, blocks_;
};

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
