
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <optional>
#include <string>

#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/output/terminal.h"
#include "app/output/text_table.h"
#include "planner/base/log.h"
#include "planner/base/parallel.h"
#include "planner/io/problems/iopddl_reader.h"
#include "planner/io/text/escapes.h"
#include "planner/solver/iopddl/integer_problem.h"

namespace dtplan::app {
namespace {

using solver::Wide;

std::string gap_text(Wide cost, Wide bound) {
  if (cost == bound) return "0";
  const auto size = std::max(std::abs(static_cast<double>(cost)), std::abs(static_cast<double>(bound)));
  return fmt::format("{:.3g}%", 100 * static_cast<double>(cost - bound) / size);
}

std::string solution_json(const solver::IntegerSolution& solution) {
  return fmt::format(R"({{"cost": "{}", "lower_bound": "{}", "peak_usage": "{}", "solution": [{}]}})"
                     "\n",
                     solution.cost, solution.lower_bound, solution.peak, fmt::join(solution.choice, ","));
}

std::string solution_text(const solver::IntegerProblem& problem, const solver::IntegerSolution& solution) {
  const bool is_optimal = solution.cost == solution.lower_bound;
  const Rows rows = {
      {"cost", fmt::format("{}", solution.cost),
       solution.cost >= solver::IntegerProblem::kForbidden ? "this includes a forbidden choice" : ""},
      {"lower bound", fmt::format("{}", solution.lower_bound),
       is_optimal ? "the solution is optimal" : "gap " + gap_text(solution.cost, solution.lower_bound)},
      {"peak usage", fmt::format("{}", solution.peak),
       problem.usage_limit ? fmt::format("of {}", *problem.usage_limit) : "with no limit"}};
  return fmt::format("{} nodes, {} edges\n\n{}", problem.nodes.size(), problem.edges.size(),
                     format_table("<><", rows));
}

/// On one line, with no newline.
std::string solve_progress(std::optional<Wide> cost, Wide bound) {
  if (!cost) return fmt::format("nothing fits yet, bound {}", bound);
  return fmt::format("cost {}, bound {}, gap {}", *cost, std::min(*cost, bound),
                     gap_text(*cost, std::min(*cost, bound)));
}

struct SolveFlags {
  std::string problem, output;
  double time_limit = 0, gap_percent = 0;
  int threads = available_threads();
  bool json = false;
};

/// Solves, writes the file, and returns what to print.
std::string solve_problem(const SolveFlags& flags, const CLI::App& command) {
  solver::Effort effort{flags.threads};
  const auto start = std::chrono::steady_clock::now();
  const auto deadline = solver::Effort::deadline_after(flags.time_limit);
  const io::Path output = flags.output.empty() && !flags.json ? "solution.json" : flags.output;
  claim_outputs(command, {{output, OutputKind::solution}});
  ProgressLine progress("reading the problem");
  const solver::IntegerProblem problem = io::read_iopddl(flags.problem);
  logging::debug("read {} nodes and {} edges", problem.nodes.size(), problem.edges.size());

  // Shutting the solver down takes time in proportion to the problem, as reading it did.
  if (flags.time_limit > 0) effort.deadline = deadline - (std::chrono::steady_clock::now() - start) / 2;
  effort.stop = &stop_on_interrupt();
  const solver::IntegerSolution solution = io::in_file(flags.problem, [&] {
    return solver::solve(problem, effort, flags.gap_percent / 100,
                         [&](auto cost, auto bound) { progress.show(solve_progress(cost, bound)); });
  });
  if (!solution.fits) {
    throw Rejection("{}: no choice was found within the usage limit of {}; the least peak found is {}",
                    flags.problem, *problem.usage_limit, solution.peak);
  }
  std::string json = solution_json(solution);
  if (!output.empty()) io::write_text(output, json);
  if (flags.json) return json;
  return fmt::format("{}\nwrote {}\n", solution_text(problem, solution), io::printable(output.string()));
}

}  // namespace

void add_solve_command(CLI::App& app) {
  const auto flags = std::make_shared<SolveFlags>();
  CLI::App& command = *app.add_subcommand("solve", "Runs the bare solver on a problem in the IOPDDL format");
  command.add_option("PROBLEM", flags->problem, "IOPDDL JSON, plain or gzipped")->required();
  add_value(command, "--time-limit", "TIME", flags->time_limit,
            "Improves the answer until then, reading included. Without it, every run gives the same answer")
      ->transform(seconds_up_to());
  add_value(command, "--gap", "PERCENT", flags->gap_percent,
            "Stops once the bound is this close to the cost; by default 0")
      ->transform(percentage());
  add_threads_flag(command, flags->threads, "By default, one a core");
  add_value(command, "-o,--output", "FILE", flags->output,
            "Where to write the solution; by default solution.json");
  command.add_flag("--json", flags->json,
                   "Prints the solution in place of the summary, and writes no file unless -o is given");
  command.footer(
      "Ctrl-C ends the search and writes the best so far.\n\nExample:\n  dtplan solve problem.json.gz "
      "--time-limit 10s");
  command.callback([flags, &command] { print(solve_problem(*flags, command)); });
}

}  // namespace dtplan::app
