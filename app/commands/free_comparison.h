#pragma once

#include <CLI/CLI.hpp>

#include "planner/io/text/json.h"
#include "planner/search/mesh_search.h"

namespace dtplan::app {

/// What the free search makes of a job that was planned for a trainer: the cost of staying with it.
class FreeComparison {
 public:
  void add_to(CLI::App& command);

  /// On the plan's own mesh, unless `search` is given.
  void run(const Plan& plan, const PlanOptions& options, const std::optional<MeshSearchOptions>& search);
  /// Both are empty if it has not run.
  std::string text(const Plan& plan) const;
  io::Json json() const;

 private:
  std::string effort_ = "auto";
  bool has_run_ = false, is_estimate_ = false;
  std::optional<MeshEstimate> best_;
  std::string recipe_;
};

}  // namespace dtplan::app
