#pragma once

#include <utility>
#include <vector>

#include "planner/base/arithmetic.h"
#include "planner/base/hash.h"

namespace dtplan::solver {

/// Random numbers that are the same on every platform.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t next() { return mix(seed_, ++drawn_); }
  int below(int bound) { return static_cast<int>((next() >> 32) * static_cast<uint64_t>(bound) >> 32); }
  /// In [0, 1).
  double fraction() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  template <class T>
  void shuffle(std::vector<T>& items) {
    for (int last = count(items) - 1; last > 0; --last) std::swap(items[last], items[below(last + 1)]);
  }

 private:
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

}  // namespace dtplan::solver
