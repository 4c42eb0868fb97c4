#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "planner/cost/hardware/presets.h"
#include "planner/plan/program.h"

namespace dtplan {

namespace solver {
struct Problem;
}

/// `memory_limit` is infinite if there is none.
using ProblemObserver = std::function<void(const solver::Problem& problem, double memory_limit)>;

/// The share of a step's time by which two plans may differ and still be a tie. The cost model's own error is
/// several times this.
constexpr double kStepTie = 0.005;

struct PlanOptions {
  Cluster cluster = default_cluster();
  std::optional<int64_t> memory_limit{};  ///< On a rank's tensors, in bytes.
  std::string strategy = "auto";          ///< "auto", "eager", "random", or one of presets().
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
  /// The optimizer of `recipes` is the user's and runs after the step, which only leaves room for its state.
  /// For PyTorch that is always so.
  bool is_optimizer_outside = false;
  /// In place of `memory_limit`: the plan's device memory must fit the cluster's GPU.
  bool fits_gpu = false;
};

/// A training step repeats for hours, so it is priced at the GPU's sustained rates. Any other graph is priced
/// as a short burst. A framework may also fuse. make_plan() and search_meshes() do this themselves.
PlanOptions for_graph(PlanOptions options, const Graph& graph);

/// Throws if the GPU lacks the fp8 that the options ask for. for_graph() does this too.
void check_fp8(const PlanOptions& options);

struct PlannedProgram {
  Plan plan;
  Program program;
};

/// Finds the fastest plan within the memory limit. If none fits, throws a Rejection that says what would.
/// Steps within kStepTie of the fastest count as equal. Of those it prefers the one that treats like layers
/// alike, and then the one with less memory. With "auto", no preset that fits is faster by more.
PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& options);

class StepCatalog;
/// The same, for a caller that plans one model many times, with options that for_graph() has given.
PlannedProgram make_plan(StepCatalog& steps, const Mesh& mesh, const PlanOptions& options);

}  // namespace dtplan
