#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>

namespace dtplan::solver {

/// What a search may use. With no deadline it is bounded by work done (see Goal), so that its answer depends
/// on neither the machine nor `threads`.
struct Effort {
  int threads = 1;
  std::optional<std::chrono::steady_clock::time_point> deadline{};
  const std::atomic<bool>* stop = nullptr;  ///< Once it is set, the search ends with the best so far.

  static std::chrono::steady_clock::time_point deadline_after(double seconds) {
    // Seconds; more would overflow the clock.
    constexpr double kLongest = 1e9;
    return std::chrono::steady_clock::now() +
           std::chrono::microseconds(static_cast<int64_t>(std::min(seconds, kLongest) * 1e6));
  }
  bool is_out_of_time() const {
    return (stop != nullptr && *stop) || (deadline && std::chrono::steady_clock::now() >= *deadline);
  }
};

/// When the search by branch and bound may stop.
struct Goal {
  double gap;   ///< As a share of the cost.
  double work;  ///< One core does about 1e9 a second.
};

}  // namespace dtplan::solver
