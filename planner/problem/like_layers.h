#pragma once

#include <vector>

#include "planner/problem/formulation.h"

namespace dtplan {

/// For each node, the first of those that stand at the same place in like layers, the first and last layers
/// included. They are of one kind, and are `allowed` the same states. No name is looked at.
///
/// The weights, in the order of their first use, are searched for tandem repeats: stretches in which each is
/// of the kind of the one a period earlier. That pairs each weight with the next layer's. The pairing then
/// grows along the transfers, breadth first, to neighbours of equal kind that have no partner yet.
/// With several `runs`, each stack of layers is cut into so many, and only the layers of one run are alike.
std::vector<int> like_layers(const Formulation& formulation, const Shortlists& allowed = {}, int runs = 1);

}  // namespace dtplan
