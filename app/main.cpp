#include <csignal>
#include <cstdio>

#include "app/commands/commands.h"
#include "app/output/terminal.h"
#include "planner/base/error.h"
#include "planner/base/log.h"
#include "planner/base/text.h"

namespace dtplan::app {
namespace {

constexpr int kUsageStatus = 2;
constexpr int kMachineStatus = 3;
constexpr int kInternalStatus = 70;

/// CLI11's complaint; or, if a word was not understood, the nearest that would be.
std::string usage_message(const CLI::App& app, const CLI::ParseError& error) {
  const CLI::App& command = app.get_subcommands().empty() ? app : *app.get_subcommands().front();
  const std::string help =
      fmt::format("; see 'dtplan {}--help'", &command == &app ? "" : command.get_name() + " ");
  for (const std::string& word : app.remaining(true)) {
    const bool is_flag = word.starts_with("--") && word.size() > 2;
    if (!is_flag && &command != &app) continue;
    std::vector<std::string> known;
    if (is_flag) {
      for (const CLI::App* owner : {&command, &app}) {
        for (const CLI::Option* option : owner->get_options()) known.push_back(option->get_name());
      }
    } else {
      for (const CLI::App* subcommand : app.get_subcommands({})) known.push_back(subcommand->get_name());
    }
    const std::string typed = word.substr(0, word.find('='));
    const std::string hint = did_you_mean(lowercase(typed), known);
    return fmt::format("there is no {} '{}'{}", is_flag ? "flag" : "command", typed,
                       hint.empty() ? help : hint);
  }
  // For a value that is not among a flag's choices, CLI11 says "--flag: typed not in {a,b}".
  const std::string_view complaint = error.what();
  const size_t typed = complaint.find(": ") + 2;
  const size_t choices = complaint.rfind(" not in {");
  if (choices == std::string_view::npos || choices < typed) return error.what() + help;
  const std::string_view listed = complaint.substr(complaint.rfind('{') + 1);
  const std::vector<std::string_view> known = split(listed.substr(0, listed.find('}')), ',');
  const std::string hint =
      did_you_mean(complaint.substr(typed, choices - typed), {known.begin(), known.end()});
  return error.what() + (hint.empty() ? help : hint);
}

int dispatch(int argc, char** argv) {
  CLI::App app("Finds the fastest way to shard a model over a device mesh, and proves it by running it.",
               "dtplan");
  app.set_version_flag("--version", "dtplan " DTPLAN_VERSION);
  app.add_flag_callback("-v,--verbose", log_verbosely, "Log the search's rounds on stderr");
  app.require_subcommand(1);
  app.fallthrough();
  for (const auto add : {add_plan_command, add_search_command, add_run_command, add_verify_command,
                         add_lower_command, add_check_command, add_diff_command, add_explain_command,
                         add_report_command, add_emit_command, add_model_command, add_calibrate_command,
                         add_solve_command, add_bench_command, add_ops_command, add_completion_command})
    add(app);
  app.footer(
      "Examples:\n  dtplan plan examples/llama3-8b-train.json.gz --mesh dp=8,tp=8\n  dtplan check --help\n\n"
      "Any file to read may be -, for standard input.");
  if (argc < 2) {
    std::fputs(app.help().c_str(), stderr);
    return kUsageStatus;
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw InputError("{}", usage_message(app, error));
    app.exit(error);
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw MachineError("cannot write to standard output");
  return 0;
}

}  // namespace
}  // namespace dtplan::app

int main(int argc, char** argv) {
  try {
    dtplan::app::log_to_stderr();
    std::signal(SIGXFSZ, SIG_IGN);  // A write past a size limit then fails as one to a full disk does.
    return dtplan::app::dispatch(argc, argv);
  } catch (const dtplan::Error& error) {
    dtplan::logging::error("{}", error.what());
    return error.exit_status();
  } catch (const std::bad_alloc&) {
    dtplan::logging::error("out of memory; try a smaller graph, or a mesh of fewer axes");
    return dtplan::app::kMachineStatus;
  } catch (const std::exception& error) {
    dtplan::logging::error("internal fault, please report it: {}", error.what());
    return dtplan::app::kInternalStatus;
  }
}
