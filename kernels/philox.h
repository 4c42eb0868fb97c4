#pragma once

#include <cstdint>

#include "kernels/portable.h"

namespace dtplan::kernels {

struct PhiloxBlock {
  uint32_t x, y, z, w;
};

/// Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a key and a counter.
DTPLAN_SHARED PhiloxBlock philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  PhiloxBlock block{static_cast<uint32_t>(counter_low), static_cast<uint32_t>(counter_low >> 32),
                    static_cast<uint32_t>(counter_high), static_cast<uint32_t>(counter_high >> 32)};
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round, key_low += 0x9E3779B9U, key_high += 0xBB67AE85U) {
    const uint64_t first = uint64_t{0xD2511F53U} * block.x;
    const uint64_t second = uint64_t{0xCD9E8D57U} * block.z;
    block = {static_cast<uint32_t>(second >> 32) ^ block.y ^ key_low, static_cast<uint32_t>(second),
             static_cast<uint32_t>(first >> 32) ^ block.w ^ key_high, static_cast<uint32_t>(first)};
  }
  return block;
}

/// Element `index` of stream `stream`, strictly between 0 and 1.
DTPLAN_SHARED double uniform(uint64_t seed, uint64_t stream, uint64_t index) {
  const PhiloxBlock block = philox(seed, index, stream);
  const uint64_t bits = (uint64_t{block.y} << 32 | block.x) >> 12;
  return (static_cast<double>(bits) + 0.5) * 0x1p-52;
}

}  // namespace dtplan::kernels
