#pragma once

#include <CLI/CLI.hpp>

#include <vector>

#include "app/output/output_files.h"

namespace dtplan::app {

using OutputKind = Output::Kind;

/// guard_outputs(), where the inputs are `other_inputs`, the command's arguments, and the values of its
/// FILE flags that are not among `outputs`. If an output is standard output, print() makes way for it.
void claim_outputs(const CLI::App& command, const std::vector<Output>& outputs,
                   std::vector<io::Path> other_inputs = {});

}  // namespace dtplan::app
