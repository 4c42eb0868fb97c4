#include "app/commands/commands.h"
#include "app/commands/free_comparison.h"
#include "app/commands/priced_plan.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/flags/recorded_flags.h"
#include "app/output/diff_results.h"
#include "app/output/plan_results.h"
#include "app/output/text_table.h"
#include "planner/io/problems/problem_export.h"

namespace dtplan::app {
namespace {

struct PlanFlags {
  PlanningFlags planning;
  FreeComparison free;
  std::string graph, from, output, problem;
  bool json = false;
};

struct Outcome {
  PlannedProgram planned;
  io::Path weights;
  io::Origin origin;
  std::string comparison{};
};

Outcome plan_afresh(const PlanFlags& flags, const io::Origin& given, ProgressLine& progress,
                    ProblemObserver on_problem) {
  if (flags.graph.empty())
    throw InputError("name a GRAPH to plan, or an old plan with --from; see 'dtplan plan --help'");
  io::Document document = flags.planning.open(flags.graph);
  io::Origin origin = traced_to_graph(document, given);
  return {flags.planning.plan(std::move(document.model()), flags.graph, progress, std::move(on_problem)),
          document.weights, std::move(origin)};
}

/// Whatever the command line does not name stays as the old plan has it.
Outcome plan_from_old(const PlanFlags& flags, const io::Origin& given, ProgressLine& progress,
                      ProblemObserver on_problem) {
  io::Document document = io::open_plan(flags.from);
  io::Origin recorded = document.origin;
  const PlannedProgram old = lowered(document, flags.from);
  const auto is_gone = [](const io::Path& path) { return !io::is_there(path) || io::is_stream(path); };
  const bool uses_own_graph = given.graph.empty() && is_gone(recorded.graph);
  if (uses_own_graph) recorded.graph = flags.from;
  std::erase_if(recorded.options, [&](const io::Origin::Option& option) {
    if (option.flag == "--mesh" || option.flag == "--cluster")
      return option.is_file && is_gone(*option.value);
    return option.flag == "--time-limit" || (uses_own_graph && shapes_the_graph(option.flag));
  });
  if (!recorded.gives("--strategy") && old.plan.strategy != "auto")
    recorded.options.push_back({"--strategy", old.plan.strategy});

  const RecordedFlags merged =
      io::in_file(flags.from, [&] { return RecordedFlags(recorded, given, flags.planning.threads()); });
  const io::Path graph = merged.origin().graph;
  document = merged.planning().open(graph);
  const io::Origin origin = traced_to_graph(document, merged.origin());
  try {
    PlannedProgram planned = merged.planning().plan(std::move(document.model()), graph, progress,
                                                    std::move(on_problem), {&old, Guide::Where::possible});
    constexpr int kMaxRows = 10;
    std::string comparison = fmt::format("\nagainst {}\n{}", io::printable(flags.from),
                                         diff_text(diff_plans(old, planned), kMaxRows));
    return {std::move(planned), document.weights, origin, std::move(comparison)};
  } catch (const Rejection& rejection) {
    throw Rejection("with the choices of {}: {}; or leave --from out, to search afresh", flags.from,
                    rejection.what());
  }
}

/// Plans, writes the file, and returns what to print.
std::string plan_graph(PlanFlags& flags, const CLI::App& command) {
  const bool prints_plan = flags.json || flags.output == "-";
  io::Path output = flags.output == "-" ? "" : flags.output;
  if (output.empty() && !prints_plan) output = "plan.json";
  if (!flags.problem.empty()) io::check_problem_name(flags.problem);
  // The plan of --from is not among the inputs: its successor may replace it, and keeps its origin.
  claim_outputs(command,
                {{output, OutputKind::plan}, {flags.problem, OutputKind::problem, "--export-problem"}});
  ProgressLine progress("reading the graph");
  ProblemObserver export_problem;
  if (!flags.problem.empty())
    export_problem = [&](const auto& problem, double limit) {
      io::export_problem(flags.problem, problem, limit);
    };
  const io::Origin given = origin_of(command, flags.graph);
  const Outcome outcome = flags.from.empty() ? plan_afresh(flags, given, progress, export_problem)
                                             : plan_from_old(flags, given, progress, export_problem);
  const auto& [plan, program] = outcome.planned;
  flags.planning.trace(outcome.planned, prints_plan);

  progress.show("writing the plan");
  std::string text = io::plan_text(plan, outcome.weights, io::folder_of_output(output),
                                   flags.planning.threads(), outcome.origin);
  if (!output.empty()) io::write_text(output, text);
  if (prints_plan) return text;
  if (flags.planning.trainer()) flags.free.plan_beside(plan, flags.planning.options(progress));
  return fmt::format("{}{}{}\nwrote {}\n", summary_text(plan, program), outcome.comparison,
                     flags.free.text(plan), io::printable(output.string()));
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto flags = std::make_shared<PlanFlags>();
  CLI::App& command = *app.add_subcommand("plan", "Finds the fastest plan that fits in memory");
  command.add_option("GRAPH", flags->graph,
                     "A dtplan graph, a PyTorch export, or a Hugging Face config.json");
  flags->planning.add_to(command);
  flags->free.add_to(command);
  add_value(command, "--from", "PLAN", flags->from,
            "Keeps this plan's choices and flags, and prices them on a new cluster or new sizes")
      ->excludes("--strategy");
  add_value(command, "-o,--output", "FILE", flags->output, "Where to write the plan; by default plan.json");
  add_value(command, "--export-problem", "FILE", flags->problem,
            "Also writes the solver's problem: IOPDDL for a .json, or a .mps; either may end in .gz");
  command.add_flag("--json", flags->json,
                   "Prints the plan in place of the summary, and writes no file unless -o is given");
  command.footer(
      "Examples:\n  dtplan plan examples/llama3-8b-train.json.gz --mesh dp=8,tp=8\n  dtplan plan --from "
      "plan.json --cluster h200 -o h200.json");
  command.callback([flags, &command] { print(plan_graph(*flags, command)); });
}

}  // namespace dtplan::app
