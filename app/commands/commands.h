#pragma once

#include <CLI/CLI.hpp>

/// Each adds one subcommand, which reports failure by throwing an Error.
namespace dtplan::app {

void add_bench_command(CLI::App& app);
void add_calibrate_command(CLI::App& app);
void add_check_command(CLI::App& app);
void add_completion_command(CLI::App& app);
void add_diff_command(CLI::App& app);
void add_emit_command(CLI::App& app);
void add_explain_command(CLI::App& app);
void add_lower_command(CLI::App& app);
void add_model_command(CLI::App& app);
void add_ops_command(CLI::App& app);
void add_plan_command(CLI::App& app);
void add_report_command(CLI::App& app);
void add_run_command(CLI::App& app);
void add_search_command(CLI::App& app);
void add_solve_command(CLI::App& app);
void add_verify_command(CLI::App& app);

}  // namespace dtplan::app
