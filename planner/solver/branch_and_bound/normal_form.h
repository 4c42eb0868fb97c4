#pragma once

#include "planner/solver/branch_and_bound/substitution.h"

namespace dtplan::solver {

/// The smaller problem that a substitution leaves, in normal form:
/// - costs[n] is node n's only unary cost, and its least entry is zero;
/// - the other costs are edges from a lower node to a higher, one a pair, with a zero in each row and column;
/// - each usage has a zero, and a node's unary usages do not overlap and come together, in order of time;
/// - a time step remains only if it might pass `limit` while its neighbours do not.
Problem substitute(const Problem& problem, const Substitution& substitution, double limit);

}  // namespace dtplan::solver
