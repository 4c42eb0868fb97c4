#include <spdlog/spdlog.h>

#include <cstdio>

#include "app/commands.h"
#include "app/terminal.h"
#include "planner/base/error.h"

namespace {

constexpr int kUsageStatus = 2;
constexpr int kMachineStatus = 3;
constexpr int kInternalStatus = 70;

int dispatch(int argc, char** argv) {
  CLI::App app("Finds the fastest way to shard a model over a device mesh, and proves it by running it.",
               "dtplan");
  app.set_version_flag("--version", "dtplan " DTPLAN_VERSION);
  app.add_flag_callback(
      "-v,--verbose", [] { spdlog::set_level(spdlog::level::debug); }, "Log the search's rounds on stderr");
  app.require_subcommand(1);
  app.fallthrough();
  dtplan::app::add_plan_command(app);
  dtplan::app::add_search_command(app);
  dtplan::app::add_run_command(app);
  dtplan::app::add_verify_command(app);
  dtplan::app::add_lower_command(app);
  dtplan::app::add_model_command(app);
  dtplan::app::add_calibrate_command(app);
  dtplan::app::add_solve_command(app);
  dtplan::app::add_bench_command(app);
  dtplan::app::add_ops_command(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw dtplan::MachineError("cannot write to standard output");
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    dtplan::app::log_to_stderr();
    return dispatch(argc, argv);
  } catch (const dtplan::Error& error) {
    spdlog::error("{}", error.what());
    return error.exit_status();
  } catch (const std::bad_alloc&) {
    spdlog::error("out of memory; try a smaller graph, or a mesh of fewer axes");
    return kMachineStatus;
  } catch (const std::exception& error) {
    spdlog::error("internal fault, please report it: {}", error.what());
    return kInternalStatus;
  }
}
