#pragma once

#include "planner/plan/program.h"

namespace dtplan {

/// Lowers a plan that came from outside, and holds it to everything that it claims: its pins, the rules for
/// inputs and gradients, each step's price, the summary and the memory limit. Throws a Rejection at the first
/// that fails. The lower bound is only checked against the objective, since proving it takes a search.
Program verify(const Plan& plan);

/// Holds a plan to the same rules, but replaces its prices and memory figures with this release's. A bound on
/// another objective proves nothing, and becomes 0. A plan that has outgrown its memory limit gets a warning.
Program reprice(Plan& plan);

/// Throws a Rejection that names the first op which needs a collective that the graph did not ask for.
void check_only_explicit_moves(const Program& program);

}  // namespace dtplan
