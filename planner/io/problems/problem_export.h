#pragma once

#include <string>

#include "planner/io/text/files.h"
#include "planner/solver/core/problem.h"

/// The planner's problem, for other solvers. Costs are nanoseconds, and an infinite limit is left out.
namespace dtplan::io {

/// The problem's nodes come first, in order. A usage that a node cannot carry itself gets a further node,
/// which forbidden pairs tie to the one or two that decide it.
std::string iopddl_text(const solver::Problem& problem, double limit);

/// A mixed-integer program in free MPS. x<n>_<s> is 1 if node n takes state s.
std::string mps_text(const solver::Problem& problem, double limit);

/// Throws unless the name ends in .json or .mps, with or without .gz.
void check_problem_name(const Path& path);
/// In the format that the name asks for.
void export_problem(const Path& path, const solver::Problem& problem, double limit);

}  // namespace dtplan::io
