#pragma once

#include <string>

#include "planner/plan/program.h"

namespace dtplan::io {

/// dtplan.program/1: all that a rank needs to run a plan, with no rule left to derive. The Python package
/// reads it. The plan must have passed check_pytorch_can_run().
std::string program_to_json(const Program& program);
/// All that a compiler needs: each value's tensor and layout, and the commands that read and write them.
std::string annotations_to_json(const Program& program);

}  // namespace dtplan::io
