#pragma once

#include <vector>

#include "planner/explain/plan_index.h"

namespace dtplan {

/// Another choice for an input or an op, priced as a whole plan: the choices near it are made again to suit
/// it, and the rest stay.
struct RunnerUp {
  Strategy strategy;         ///< For an input, it has one result.
  Nanoseconds extra_time;    ///< What the plan's objective grows by.
  int64_t extra_peak_bytes;  ///< Likewise its peak memory.
  bool fits;
  bool leaves_strategy;  ///< The plan's hand-written strategy does not allow it.
  int others_changed;    ///< Inputs and ops whose placements change with it.
};

struct RunnersUp {
  std::vector<RunnerUp> best{};  ///< Those that fit come first, cheapest first.
  int alternatives = 0;          ///< All that the search had, beside the one chosen.
  int replanned = 0;             ///< How many other inputs and ops were free to change.
  bool is_whole_plan = false;    ///< They all were.
};

struct ExplainOptions {
  int runners_up = 4;
  int max_searched = 1000;  ///< Beyond this many groups, only the costliest get runners-up.
  int threads = 1;
  bool is_for_pytorch = false;  ///< See PlanOptions.
};

/// For each tensor, which is an input or is made by an op that is not a view. Empty if the plan is not one
/// that the search could have made.
std::vector<RunnersUp> find_runners_up(const PlanIndex& index, const std::vector<TensorId>& tensors,
                                       const ExplainOptions& options);

}  // namespace dtplan
