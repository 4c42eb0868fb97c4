#pragma once

#include <CLI/CLI.hpp>

#include "planner/io/text/json.h"
#include "planner/search/mesh_search.h"

namespace dtplan::app {

/// What the free search makes of a job that was planned for a trainer: the cost of staying with it.
class FreeComparison {
 public:
  void add_to(CLI::App& command);

  /// Plans freely on the plan's own mesh.
  void plan_beside(const Plan& plan, const PlanOptions& options);
  /// Runs the trainer's `own` search, and the free one. A large job's is only estimated, on another thread.
  MeshRanking search_beside(const Model& model, const PlanOptions& options, MeshSearchOptions search,
                            const std::function<MeshRanking()>& own);
  /// Both are empty if it has not run.
  std::string text(const Plan& plan) const;
  io::Json json() const;

 private:
  void note(const std::function<Plan()>& plan_freely);

  std::string effort_ = "auto";
  bool has_run_ = false, is_estimate_ = false;
  std::optional<MeshEstimate> best_;
  std::string recipe_;
};

}  // namespace dtplan::app
