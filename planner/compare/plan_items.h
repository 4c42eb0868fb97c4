#pragma once

#include <vector>

#include "planner/compare/plan_diff.h"

namespace dtplan {

/// One thing that a plan decides, in words that compare across graphs and meshes, with its cost in a step.
struct PlanItem {
  Change::Subject subject;
  std::string what{}, name{}, module{}, placements{};
  TensorId tensor = kNone;
  Nanoseconds time = 0;
  int64_t comm_bytes = 0;
  int64_t memory_bytes = 0;
};

/// All but `moves` are parallel to the graph's lists. A view has no placements here: its readers decide them.
struct PlanItems {
  explicit PlanItems(const PlannedProgram& planned);

  std::vector<PlanItem> inputs, nodes, outputs, moves;
};

}  // namespace dtplan
