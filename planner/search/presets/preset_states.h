#pragma once

#include "planner/problem/formulation.h"
#include "planner/search/presets/presets.h"
#include "planner/search/presets/weight_roles.h"

namespace dtplan {

/// The states of each node that agree with a preset. The search still chooses what the preset leaves open,
/// such as sequence parallelism. Pins win over the preset.
Shortlists allowed_states(const Formulation& formulation, const WeightRoles& roles, const PresetAxes& preset);

/// The least that a rank holds of the inputs.
double stored_bytes(const Formulation& formulation, const WeightRoles& roles, const PresetAxes& preset);

}  // namespace dtplan
