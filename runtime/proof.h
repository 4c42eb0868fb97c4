#pragma once

#include <vector>

#include "planner/plan/program.h"
#include "planner/plan/run_report.h"

namespace dtplan::runtime {

/// The graph's ops in order on one rank. The search has no hand in it.
Plan unsharded_plan(const Plan& plan);

/// Throws, before anything is allocated, if the plan has an op that cannot be run or is too large for this
/// host.
void check_runnable(const Plan& plan, const Program& program);

/// Runs the program on CPU ranks and the graph on one, and holds every replica of every output to the
/// unsharded one and to `expected`, and the bytes that each step moved to those that it was priced at.
RunReport prove(const Plan& plan, const Program& program, const std::vector<Array>& inputs,
                const NamedArrays& expected, uint64_t seed);

}  // namespace dtplan::runtime
