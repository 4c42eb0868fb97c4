#pragma once

#include <cstring>

#include "kernels/symmetric/heap.h"

namespace dtplan::kernels::symmetric {

/// What one instruction loads or stores.
template <class Lane, int kLanes>
struct alignas(sizeof(Lane) * kLanes) Vector {
  std::array<Lane, kLanes> lanes;
};
constexpr int kVectorBytes = 16;

/// `address` is aligned to the type.
template <class T>
DTPLAN_SHARED T load(const std::byte* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
DTPLAN_SHARED void store(std::byte* address, const T& value) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof value);
#endif
}

/// The loads that a thread issues before it needs the first. A peer's memory is microseconds away.
constexpr int kLoadsInFlight = 4;

template <class Unit, class Block>
DTPLAN_ON_BLOCK void copy_units(Block& block, std::byte* to, const std::byte* from, int bytes) {
  constexpr int kUnit = sizeof(Unit);
  const int step = block.threads() * kUnit;
  for (int first = block.thread() * kUnit; first < bytes; first += kLoadsInFlight * step) {
    std::array<Unit, kLoadsInFlight> units{};
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * step < bytes) units[i] = load<Unit>(from + first + i * step);
    }
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * step < bytes) store(to + first + i * step, units[i]);
    }
  }
}

/// For two addresses that are equally far from a multiple of the unit.
template <class Unit, class Block>
DTPLAN_ON_BLOCK void copy_in_units_of(Block& block, std::byte* to, const std::byte* from, int bytes) {
  constexpr int kUnit = sizeof(Unit);
  const int gap = static_cast<int>(-reinterpret_cast<uintptr_t>(to) % kUnit);
  const int head = gap < bytes ? gap : bytes;
  const int body = (bytes - head) / kUnit * kUnit;
  copy_units<Unit>(block, to + head, from + head, body);
  for (int edge = block.thread(); edge < bytes - body; edge += block.threads()) {
    const int at = edge < head ? edge : edge + body;
    to[at] = from[at];
  }
}

/// One block copies tile `tile` of `bytes` bytes, in the widest units that both addresses allow.
template <class Block>
DTPLAN_ON_BLOCK void copy_tile(Block& block, std::byte* to, const std::byte* from, int64_t bytes,
                               int64_t tile, int tile_bytes) {
  const int64_t start = tile * tile_bytes;
  const int length = bytes - start < tile_bytes ? static_cast<int>(bytes - start) : tile_bytes;
  const uintptr_t skew = reinterpret_cast<uintptr_t>(to) ^ reinterpret_cast<uintptr_t>(from);
  if (skew % kVectorBytes == 0) {
    copy_in_units_of<Vector<uint32_t, 4>>(block, to + start, from + start, length);
  } else if (skew % 4 == 0) {
    copy_in_units_of<uint32_t>(block, to + start, from + start, length);
  } else if (skew % 2 == 0) {
    copy_in_units_of<uint16_t>(block, to + start, from + start, length);
  } else {
    copy_units<uint8_t>(block, to + start, from + start, length);
  }
}

DTPLAN_SHARED int64_t tiles_in(int64_t bytes, int tile_bytes) {
  return (bytes + tile_bytes - 1) / tile_bytes;
}

/// Binary search for the piece that holds `tile`, given each piece's first tile. It skips empty pieces.
DTPLAN_SHARED int piece_of(int64_t tile, const int64_t* first_tiles, int pieces) {
  int low = 0;
  for (int high = pieces; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (first_tiles[middle] <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

/// Calls `work` on this block's share of the tiles. Each member starts at its own part of the list, so that
/// they do not all read from one peer at once.
template <class Block, class Work>
DTPLAN_ON_BLOCK void for_each_tile(Block& block, const Team& team, int64_t tiles, Work work) {
  const int64_t start = tiles * team.position / team.size;
  for (int64_t turn = block.index(); turn < tiles; turn += block.blocks())
    work(start + turn < tiles ? start + turn : start + turn - tiles);
}

}  // namespace dtplan::kernels::symmetric
