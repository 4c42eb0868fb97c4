#pragma once

#include <string>

#include "planner/plan/program.h"

/// Tests of passes as text, so that a change in behaviour reads as a diff.
namespace dtplan::test {

/// A line for each node and each output.
std::string listing(const Graph& graph);
/// A line for each command.
std::string listing(const Program& program);

/// Holds `text` to a file of the source tree. With DTPLAN_UPDATE_LISTINGS set, it writes the file first.
void check_listing(const std::string& file, const std::string& text);

/// Three layers and their backward pass.
Model three_layers();
/// A mixture of experts that sorts its tokens, and its backward pass, with `before` in its text replaced by
/// `after`.
Model mixture(const std::string& before = "", const std::string& after = "");

}  // namespace dtplan::test
