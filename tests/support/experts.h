#pragma once

#include "tests/support/fixtures.h"

namespace dtplan::test {

/// A mixture-of-experts layer and its loss. Its tokens and bins are pinned, if a placement is given as JSON.
Model expert_layer(int groups, int tokens, int experts, int capacity, const std::string& placement,
                   int width = 3, int choices = 2);

/// The op that each routed all-to-all is in, and its axes.
std::vector<std::string> routes_of(const PlannedProgram& planned);

/// A training step whose plan routes tokens, forward and backward.
struct RoutedLayer {
  std::string why, mesh, placement;
  int groups, tokens, choices, experts, capacity;

  PlannedProgram plan() const;
};
const std::vector<RoutedLayer>& routed_layers();

/// A random plan of a small training step.
PlannedProgram random_layer_plan(uint64_t seed);

}  // namespace dtplan::test
