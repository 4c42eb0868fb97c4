#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/search/planner.h"

/// Planning a finished plan's graph again, with one thing changed. `options` are those that it was made with.
namespace dtplan {

/// With more pins, each 'GLOB=S(0),R'. Where costs tie, the plan's choices stay.
PlannedProgram plan_with_pins(const PlannedProgram& planned, const std::vector<std::string>& pins,
                              const PlanOptions& options);

/// The same graph, mesh, cluster, pins and memory limit under another strategy.
struct Rival {
  std::vector<std::string> strategies;  ///< More than one where the mesh makes them the same.
  std::optional<Summary> summary{};     ///< Nothing if it does not fit.
  Recipe recipe{};
  std::string refusal{};
};

/// "auto" and the presets. The one that the plan was made with comes first, and is the plan.
std::vector<Rival> plan_rivals(const Plan& plan, const PlanOptions& options);

}  // namespace dtplan
