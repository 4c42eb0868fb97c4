#pragma once

#include <atomic>
#include <chrono>

#include "planner/search/planner.h"
#include "planner/solver/core/effort.h"

namespace dtplan {

/// When a search under a time limit or a stop signal has to end. It does so in two steps. First the solver is
/// told to settle for its best so far. A little later whatever still runs is cancelled, in time for the plan
/// to be written.
class Deadline {
 public:
  /// `options` must outlive this. The time to finish a plan grows with the graph's `ops`.
  Deadline(const PlanOptions& options, int ops);

  /// A search that `must_find` a plan, as there is none in hand, goes on past the time limit. A signal gives
  /// it most of a second.
  solver::Effort effort(int threads, bool must_find) const;
  bool cancels(bool must_find) const;

  bool is_up() const { return effort(1, false).is_out_of_time(); }
  bool is_interrupted() const { return stop_ != nullptr && *stop_; }

  void warn_of_early_end() const;
  [[noreturn]] void fail_for_want_of_a_plan() const;

 private:
  using Clock = std::chrono::steady_clock;

  const std::atomic<bool>* stop_;
  std::optional<Clock::time_point> settles_at_, cancels_at_;
  mutable std::atomic<Clock::time_point> interrupted_at_{Clock::time_point::max()};
};

}  // namespace dtplan
