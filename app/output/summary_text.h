#pragma once

#include <string>

#include "planner/plan/program.h"

namespace dtplan::io {

/// One screen: the step's time and memory, the gap to the bound, the collectives, and the weights' layout.
std::string summary_text(const Plan& plan, const Program& program);

}  // namespace dtplan::io
