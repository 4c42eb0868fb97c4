#pragma once

#include "kernels/fused/elements.h"

/// What a generated kernel needs of a GPU. The tests fill the same names with fibers and checked pointers.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define IN(T) const T*
#define OUT(T) T*
#define UNALIASED __restrict__

namespace dtplan::kernels {

inline unsigned block_index() { return blockIdx.x; }
inline unsigned thread_index() { return threadIdx.x; }

/// Packs move as words, or the compiler would split them into their elements.
template <int Bytes>
struct WordOf {
  using Type = Pack<uint32_t, Bytes / 4>;
};
template <>
struct WordOf<2> {
  using Type = uint16_t;
};
template <>
struct WordOf<1> {
  using Type = uint8_t;
};

template <int Lanes, class T, class Index>
Pack<T, Lanes> load(const T* from, Index offset) {
  using Word = typename WordOf<sizeof(T) * Lanes>::Type;
  return same_bits<Pack<T, Lanes>>(*reinterpret_cast<const Word*>(from + offset));
}

template <int Lanes, class T, class Index>
void store(T* to, Index offset, Pack<T, Lanes> pack) {
  using Word = typename WordOf<sizeof(T) * Lanes>::Type;
  *reinterpret_cast<Word*>(to + offset) = same_bits<Word>(pack);
}

/// A butterfly all-reduce by warp shuffles: combines a value over each `Threads` neighbours, and gives all of
/// them the same bits. Above a warp, they are the whole block, and the warps meet in shared memory.
template <int Threads, class T, class Combine>
T across_row(T value, Combine combine) {
  constexpr unsigned kWarp = 0xFFFFFFFF;
#pragma unroll
  for (int apart = (Threads < 32 ? Threads : 32) / 2; apart > 0; apart /= 2)
    value = combine(value, __shfl_xor_sync(kWarp, value, apart));
  if constexpr (Threads > 32) {
    __shared__ T of_warps[Threads / 32];  // Each call has its own, since each has its own Combine.
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return across_row<Threads / 32>(of_warps[threadIdx.x % (Threads / 32)], combine);
  } else {
    return __shfl_sync(kWarp, value, 0, Threads);
  }
}

template <class T, class Combine>
void update(T* table, int64_t offset, T value, Combine combine) {
  const auto swap_in = [&](auto* word) {
    for (auto seen = *word;;) {
      const auto found = atomicCAS(word, seen, same_bits<decltype(seen)>(combine(same_bits<T>(seen), value)));
      if (found == seen) return;
      seen = found;
    }
  };
  if constexpr (sizeof(T) == 4) {
    swap_in(reinterpret_cast<unsigned*>(table + offset));
  } else {
    swap_in(reinterpret_cast<unsigned long long*>(table + offset));
  }
}

template <class Real>
void add_to(Real* table, int64_t offset, Real value) {
  atomicAdd(table + offset, value);
}
inline void add_to(int64_t* table, int64_t offset, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(table + offset), static_cast<unsigned long long>(value));
}

}  // namespace dtplan::kernels
