#include "app/commands/commands.h"
#include "app/commands/priced_plan.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/output/diff_results.h"
#include "app/output/terminal.h"

namespace dtplan::app {
namespace {

struct DiffFlags {
  std::string before, after, output;
  bool all = false;
  bool exit_code = false;
  bool json = false;
};

void diff_files(const DiffFlags& flags, const CLI::App& command) {
  claim_outputs(command, {{flags.output, OutputKind::comparison}});
  const PlannedProgram before = lowered(io::open_plan(flags.before), flags.before);
  const PlanDiff diff = diff_plans(before, lowered(io::open_plan(flags.after), flags.after));
  if (!flags.output.empty()) io::write_text(flags.output, diff_json(diff));
  print(flags.json ? diff_json(diff) : flags.all ? diff_text(diff, INT32_MAX) : diff_text(diff));
  if (flags.exit_code && (diff.graph.any || !diff.changes.empty())) throw Rejection("the plans differ");
}

}  // namespace

void add_diff_command(CLI::App& app) {
  const auto flags = std::make_shared<DiffFlags>();
  CLI::App& command =
      *app.add_subcommand("diff", "Shows which ops, placements and collectives differ between two plans");
  command.add_option("A", flags->before, "The earlier plan")->required();
  command.add_option("B", flags->after, "The later plan")->required();
  command.add_flag("--all", flags->all, "Shows every change, not only the largest");
  command.add_flag("--exit-code", flags->exit_code, "Exits 1 if the plans differ");
  add_value(command, "-o,--output", "FILE", flags->output, "Also writes the JSON");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer(
      "Examples:\n  dtplan diff old.json new.json\n  git show main:plans/llama.json | dtplan diff - "
      "plans/llama.json");
  command.callback([flags, &command] { diff_files(*flags, command); });
}

}  // namespace dtplan::app
