#pragma once

#include "planner/search/planner.h"

namespace dtplan {

/// An old plan whose choices a new one keeps.
struct Guide {
  enum class Where : uint8_t {
    costs_tie,  ///< The new plan is as good as one made afresh.
    possible,   ///< Only what the old plan has no say in, or what is no longer legal, is searched.
  };

  const PlannedProgram* old = nullptr;  ///< Null for none.
  Where where = Where::costs_tie;
  bool keeps_prices = false;  ///< The old plan's cluster stands, whatever its preset's figures are now.
};

/// make_plan(), for a graph, sizes, a mesh or a cluster that may differ from the guide's.
PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& options, const Guide& guide);

}  // namespace dtplan
