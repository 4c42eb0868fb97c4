#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <vector>

namespace dtplan::solver {

/// Memory over time, with logarithmic changes to an interval and the peak always at hand.
class PeakTree {
 public:
  explicit PeakTree(const std::vector<double>& profile)
      : leaves_(std::bit_ceil(profile.size())), added_(2 * leaves_), peak_(2 * leaves_) {
    std::ranges::copy(profile, peak_.begin() + static_cast<std::ptrdiff_t>(leaves_));
    for (size_t node = leaves_ - 1; node >= 1; --node) refresh(node);
  }

  double peak() const { return peak_[1]; }

  /// Adds `bytes` to time steps [begin, end).
  void add(int begin, int end, double bytes) {
    if (begin >= end) return;
    for (size_t low = leaves_ + begin, high = leaves_ + end; low < high; low /= 2, high /= 2) {
      if (low % 2 == 1) raise(low++, bytes);
      if (high % 2 == 1) raise(--high, bytes);
    }
    for (const size_t leaf : {leaves_ + begin, leaves_ + end - 1}) {
      for (size_t node = leaf / 2; node >= 1; node /= 2) refresh(node);
    }
  }

 private:
  void raise(size_t node, double bytes) {
    added_[node] += bytes;
    peak_[node] += bytes;
  }
  void refresh(size_t node) { peak_[node] = std::max(peak_[2 * node], peak_[2 * node + 1]) + added_[node]; }

  size_t leaves_;
  std::vector<double> added_, peak_;
};

}  // namespace dtplan::solver
