#include "app/commands.h"
#include "app/planning_flags.h"
#include "planner/io/problem_export.h"
#include "planner/io/summary_text.h"

namespace dtplan::app {
namespace {

struct PlanFlags {
  PlanningFlags planning;
  std::string graph, output, problem;
  bool json = false;
};

/// Plans, writes the file, and returns what to print.
std::string plan_graph(const PlanFlags& flags) {
  const io::Path output = flags.output.empty() && !flags.json ? "plan.json" : flags.output;
  if (!output.empty()) io::check_plan_destination(output);
  if (!flags.problem.empty()) io::check_problem_destination(flags.problem);
  ProgressLine progress("reading the graph");
  io::Document document = flags.planning.open(flags.graph);
  ProblemObserver export_problem;
  if (!flags.problem.empty())
    export_problem = [&](const auto& problem, double limit) {
      io::export_problem(flags.problem, problem, limit);
    };
  const PlannedProgram planned =
      flags.planning.plan(std::move(document.model()), flags.graph, progress, export_problem);
  const auto& [plan, program] = planned;
  flags.planning.trace(planned, flags.json);

  progress.show("writing the plan");
  std::string text = io::plan_text(plan, document.weights, output.parent_path(), flags.planning.threads());
  if (!output.empty()) io::write_atomically(output, text);
  if (flags.json) return text;
  return fmt::format("{}\nwrote {}\n", io::summary_text(plan, program), output.string());
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto flags = std::make_shared<PlanFlags>();
  CLI::App& command = *app.add_subcommand("plan", "Finds the fastest plan that fits in memory");
  command
      .add_option("GRAPH", flags->graph, "A dtplan graph, a PyTorch export, or a Hugging Face config.json")
      ->required();
  flags->planning.add_to(command);
  command.add_option("-o,--output", flags->output, "Where to write the plan; by default plan.json")
      ->type_name("FILE");
  command
      .add_option("--export-problem", flags->problem,
                  "Also writes the solver's problem: IOPDDL for a .json, or a .mps; either may end in .gz")
      ->type_name("FILE");
  command.add_flag("--json", flags->json,
                   "Prints the plan in place of the summary, and writes no file unless -o is given");
  command.footer("Example:\n  dtplan plan examples/llama3-8b-train.json.gz --mesh dp=8,tp=8");
  command.callback([flags] { print(plan_graph(*flags)); });
}

}  // namespace dtplan::app
