#pragma once

#include <CLI/CLI.hpp>

#include "planner/io/graphs/model_step.h"

namespace dtplan::app {

/// Adds the flags that turn a Hugging Face config into a step. `step` must outlive the parsing.
void add_model_flags(CLI::App& command, io::ModelStep& step);

}  // namespace dtplan::app
