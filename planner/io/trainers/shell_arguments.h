#pragma once

#include "planner/io/trainers/launch_settings.h"

namespace dtplan::io {

/// The --flags of a plain list or of a shell script, each with the words after it on its line. Nothing is
/// run. A variable is filled in if the file gives it one plain value, and otherwise keeps its $.
LaunchSettings parse_shell_arguments(const std::string& text);

}  // namespace dtplan::io
