#pragma once

#include <ucontext.h>

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "kernels/fused/elements.h"
#include "kernels/special.h"

/// kernels/fused/cuda_block.h for a CPU, so that the very text of a generated kernel runs in tests. A block's
/// threads take turns as fibers, and every access is checked against its buffer.
#define KERNEL(threads) void
#define IN(T) Checked<T>
#define OUT(T) Checked<T>
#define UNALIASED

namespace dtplan::kernels {

template <class T>
struct Checked {
  std::byte* data;
  int64_t bytes;
};

struct Grid {
  unsigned block = 0, thread = 0;
  int bad_accesses = 0;
  ucontext_t scheduler{};
  std::vector<ucontext_t> fibers;
  std::vector<int> meetings;                          ///< By thread.
  std::array<std::array<uint64_t, 1024>, 2> shown{};  ///< By a meeting's parity, and by thread.
  void (*call)(const Checked<void>*) = nullptr;
  const Checked<void>* arguments = nullptr;
};
static thread_local Grid grid;

static unsigned block_index() { return grid.block; }
static unsigned thread_index() { return grid.thread; }

static void access(std::byte* data, int64_t bytes, int64_t offset, void* value, int64_t size, bool is_store) {
  if (offset < 0 || offset + size > bytes ||
      reinterpret_cast<uintptr_t>(data + offset) % (size < 16 ? size : 16) != 0) {
    ++grid.bad_accesses;
    return;
  }
  std::memcpy(is_store ? data + offset : value, is_store ? value : data + offset, size);
}

template <int Lanes, class T>
static Pack<T, Lanes> load(Checked<T> from, int64_t offset) {
  Pack<T, Lanes> pack{};
  access(from.data, from.bytes, offset * sizeof(T), &pack, sizeof pack, false);
  return pack;
}

template <int Lanes, class T>
static void store(Checked<T> to, int64_t offset, Pack<T, Lanes> pack) {
  access(to.data, to.bytes, offset * sizeof(T), &pack, sizeof pack, true);
}

template <class T, class Combine>
void update(Checked<T> table, int64_t offset, T value, Combine combine) {
  store(table, offset, Pack<T, 1>{{combine(load<1>(table, offset).at[0], value)}});
}

template <class T>
void add_to(Checked<T> table, int64_t offset, T value) {
  update(table, offset, value, [](T a, T b) { return add(a, b); });
}

template <int Threads, class T, class Combine>
T across_row(T value, Combine combine) {
  auto& shown = grid.shown[grid.meetings[grid.thread]++ % 2];
  std::memcpy(&shown[grid.thread], &value, sizeof value);
  swapcontext(&grid.fibers[grid.thread], &grid.scheduler);
  const unsigned first = grid.thread / Threads * Threads;
  value = same_bits<T>(shown[first]);
  for (int other = 1; other < Threads; ++other) value = combine(value, same_bits<T>(shown[first + other]));
  return value;
}

static void run_as_fibers(unsigned threads) {
  constexpr size_t kStack = 64 << 10;
  static thread_local std::vector<std::byte> stacks;
  if (stacks.size() < threads * kStack) stacks.resize(threads * kStack);
  grid.fibers.resize(threads);
  grid.meetings.assign(threads, 0);
  for (unsigned thread = 0; thread < threads; ++thread) {
    ucontext_t& fiber = grid.fibers[thread];
    getcontext(&fiber);
    fiber.uc_stack = {&stacks[thread * kStack], 0, kStack};
    fiber.uc_link = &grid.scheduler;
    makecontext(
        &fiber, +[] { grid.call(grid.arguments); }, 0);
  }
  for (int round = 0; round == grid.meetings[0]; ++round) {
    for (grid.thread = 0; grid.thread < threads; ++grid.thread)
      swapcontext(&grid.scheduler, &grid.fibers[grid.thread]);
  }
}

/// Returns how many accesses were out of bounds or misaligned.
extern "C" int launch(void (*call)(const Checked<void>*), const Checked<void>* arguments, unsigned blocks,
                      unsigned threads, bool threads_meet) {
  grid.call = call;
  grid.arguments = arguments;
  grid.bad_accesses = 0;
  for (grid.block = 0; grid.block < blocks; ++grid.block) {
    if (threads_meet) run_as_fibers(threads);
    for (grid.thread = 0; !threads_meet && grid.thread < threads; ++grid.thread) call(arguments);
  }
  return grid.bad_accesses;
}

}  // namespace dtplan::kernels
