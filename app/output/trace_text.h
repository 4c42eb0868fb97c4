#pragma once

#include <string>

#include "planner/plan/program.h"

namespace dtplan::io {

/// Each op with its operands' placements and rank 0's shapes, under the moves that come before it.
std::string trace_text(const Program& program);

}  // namespace dtplan::io
