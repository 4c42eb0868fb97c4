#pragma once

#include <optional>
#include <string>

#include "planner/io/text/files.h"
#include "planner/solver/iopddl/integer_problem.h"

/// What `solve` prints and writes.
namespace dtplan::io {

std::string solution_json(const solver::IntegerSolution& solution);
std::string solution_text(const solver::IntegerProblem& problem, const solver::IntegerSolution& solution);
/// On one line, with no newline.
std::string solve_progress(std::optional<solver::Wide> cost, solver::Wide bound);

}  // namespace dtplan::io
