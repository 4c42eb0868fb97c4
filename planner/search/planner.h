#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "planner/plan/program.h"

namespace dtplan {

namespace solver {
struct Problem;
}

/// `memory_limit` is infinite if there is none.
using ProblemObserver = std::function<void(const solver::Problem& problem, double memory_limit)>;

struct PlanOptions {
  Cluster cluster = cluster_presets().front();
  std::optional<int64_t> memory_limit{};  ///< Bytes a rank.
  std::string strategy = "auto";          ///< "auto", "eager", "random", or one of layout_names().
  uint64_t seed = 0;
  int threads = 1;
  std::optional<double> time_limit_s{};
  bool is_explicit = false;  ///< Only the graph's own redistribute ops may communicate.
  /// Told what the planner is doing, in a few words.
  std::function<void(const std::string&)> on_progress{};
  /// Called once, with the dense problem whose solution becomes the plan. On a large mesh that is the
  /// problem over each node's shortlist; with `eager` and `random` each node has one state.
  ProblemObserver on_problem{};
  /// When the time limit began to run; by default, at the call.
  std::optional<std::chrono::steady_clock::time_point> start{};
  /// Once this is set, the search ends with the best plan so far.
  const std::atomic<bool>* stop = nullptr;
  RecipeOptions recipes{};
  bool is_for_pytorch = false;  ///< Only what the PyTorch bridge can run; see pytorch_limits.h.
};

struct PlannedProgram {
  Plan plan;
  Program program;
};

/// Finds the fastest plan within the memory limit. If none fits, throws a Rejection that says what would.
/// With "auto", the plan is no slower than that of any hand-written layout that fits.
PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& options);

}  // namespace dtplan
