#pragma once

#include <string>

#include "planner/plan/program.h"

namespace dtplan::app {

/// One screen: the step's time and memory, the gap to the bound, the collectives, and the weights' layout.
std::string summary_text(const Plan& plan, const Program& program);

/// Each op with its operands' placements and rank 0's shapes, under the moves that come before it.
std::string trace_text(const Program& program);

/// A pipeline's first and last stages.
std::string stage_table(const Program& program, int rows_at_each_end);

}  // namespace dtplan::app
