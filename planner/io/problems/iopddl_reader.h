#pragma once

#include "planner/io/text/files.h"
#include "planner/solver/iopddl/integer_problem.h"

namespace dtplan::io {

/// Reads a problem in the IOPDDL contest's JSON, plain or gzipped.
solver::IntegerProblem read_iopddl(const Path& path);

}  // namespace dtplan::io
