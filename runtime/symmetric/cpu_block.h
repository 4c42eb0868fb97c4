#pragma once

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <thread>
#include <utility>

namespace dtplan::runtime::symmetric {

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

}  // namespace dtplan::runtime::symmetric
