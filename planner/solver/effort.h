#pragma once

#include <atomic>
#include <chrono>
#include <optional>

namespace dtplan::solver {

/// Effort is otherwise bounded by work done, so an answer depends on neither the machine nor `threads`.
struct Effort {
  int threads = 1;
  std::optional<std::chrono::steady_clock::time_point> deadline{};
  const std::atomic<bool>* stop = nullptr;  ///< Once it is set, the search ends with the best so far.

  bool is_out_of_time() const {
    return (stop != nullptr && *stop) || (deadline && std::chrono::steady_clock::now() >= *deadline);
  }
};

}  // namespace dtplan::solver
