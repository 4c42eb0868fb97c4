#pragma once

#include <cstdint>

#include "planner/base/hash.h"

namespace dtplan::solver {

/// Random numbers that are the same on every platform.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t next() { return mix(seed_, ++drawn_); }
  int below(int bound) { return static_cast<int>((next() >> 32) * static_cast<uint64_t>(bound) >> 32); }

 private:
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

}  // namespace dtplan::solver
