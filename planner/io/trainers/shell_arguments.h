#pragma once

#include "planner/io/trainers/launch_settings.h"

namespace dtplan::io {

/// The --flags of a plain list, or of the command of a shell script that has --micro-batch-size. Nothing is
/// run. Variables, arrays, arithmetic and simple tests are followed, and what cannot be told keeps its $.
LaunchSettings parse_shell_arguments(const std::string& text);

}  // namespace dtplan::io
