#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

namespace dtplan::runtime {

/// Counts the bytes of the arrays that one rank holds between commands.
class MemoryMeter {
 public:
  /// The bytes are counted until its last copy is gone, which must be before the meter is.
  using Claim = std::shared_ptr<void>;

  Claim claim(int64_t bytes) {
    held_ += bytes;
    peak_ = std::max(peak_, held_);
    return {nullptr, [this, bytes](void*) { held_ -= bytes; }};
  }
  int64_t peak() const { return peak_; }

 private:
  int64_t held_ = 0, peak_ = 0;
};

}  // namespace dtplan::runtime
