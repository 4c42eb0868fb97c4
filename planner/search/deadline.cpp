#include "planner/search/deadline.h"

#include "planner/base/log.h"

namespace dtplan {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

/// For each op of the graph, on one core: lowering and simulating a solution, and writing the plan.
constexpr microseconds kLoweringAnOp{20}, kWritingAnOp{15};
/// After a signal: the time to lower the solver's best, and the time to find a first plan. Both leave enough
/// of a second to write it.
constexpr milliseconds kGraceToSettle{250}, kGraceToFind{700};

}  // namespace

Deadline::Deadline(const PlanOptions& options, int ops) : stop_(options.stop) {
  if (!options.time_limit_s) return;
  constexpr double kLongest = 1e9;  // Seconds; more would overflow the clock.
  const std::chrono::duration<double> limit(std::min(*options.time_limit_s, kLongest));
  cancels_at_ = options.start.value_or(Clock::now()) + std::chrono::duration_cast<Clock::duration>(limit) -
                ops * kWritingAnOp;
  settles_at_ = *cancels_at_ - ops * kLoweringAnOp - std::chrono::duration_cast<Clock::duration>(limit / 50);
}

solver::Effort Deadline::effort(int threads, bool must_find) const {
  return must_find ? solver::Effort{threads} : solver::Effort{threads, settles_at_, stop_};
}

bool Deadline::cancels(bool must_find) const {
  if (is_interrupted()) {
    Clock::time_point unseen = Clock::time_point::max();
    interrupted_at_.compare_exchange_strong(unseen, Clock::now());
    if (Clock::now() >= interrupted_at_.load() + (must_find ? kGraceToFind : kGraceToSettle)) return true;
  }
  return !must_find && cancels_at_ && Clock::now() >= *cancels_at_;
}

void Deadline::warn_of_early_end() const {
  logging::warn("{}; this is the best plan so far", is_interrupted() ? "interrupted" : "time ran out");
}

void Deadline::fail_for_want_of_a_plan() const {
  constexpr int kInterruptedStatus = 130;
  if (is_interrupted()) throw Error(kInterruptedStatus, "interrupted before the search had a plan to give");
  throw Rejection(
      "time ran out before the search had a plan to give, though there may be one; raise --time-limit");
}

}  // namespace dtplan
