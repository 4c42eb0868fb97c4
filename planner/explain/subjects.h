#pragma once

#include <string>
#include <vector>

#include "planner/explain/plan_index.h"

/// Choosing what to explain. A tensor stands for itself and for the op that makes it.
namespace dtplan {

/// The tensors whose name or dotted path matches; if there are none, the weights and ops of the modules that
/// match; or else the ops whose operator does. Leading parts of a path may be left off. Throws, offering the
/// nearest name, if nothing matches.
std::vector<TensorId> tensors_matching(const PlanIndex& index, const std::string& glob);

/// Puts together the tensors that are in the same place of different layers, and are planned alike.
/// Groups come in the order of their first members.
std::vector<std::vector<TensorId>> group_alike(const PlanIndex& index, const std::vector<TensorId>& tensors);

}  // namespace dtplan
