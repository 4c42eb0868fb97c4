#include "app/commands/commands.h"
#include "app/commands/priced_plan.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/output/report/page.h"
#include "planner/base/parallel.h"
#include "planner/io/text/escapes.h"

namespace dtplan::app {
namespace {

struct ReportFlags {
  std::string plan = "plan.json";
  std::string output = "plan.html";
  std::string title;
  int threads = available_threads();
  bool skips_comparison = false;
};

void write_report(const ReportFlags& flags, const CLI::App& command) {
  if (flags.output.empty()) throw InputError("-o is empty; name a file, or - to print the page");
  claim_outputs(command, {{flags.output, OutputKind::page}}, {flags.plan});
  std::string page;
  {
    ProgressLine progress("reading the plan");
    const auto [planned, options] = open_priced(flags.plan, flags.threads, progress);
    // Any warning was shown when the plan was made.
    mute_warnings();
    const std::vector<Rival> rivals =
        flags.skips_comparison ? std::vector<Rival>() : plan_rivals(planned.plan, options);
    progress.show("pricing the runners-up");
    const std::string title = flags.title.empty() ? io::Path(flags.plan).filename().string() : flags.title;
    page = report_page(planned, title, rivals,
                       {.threads = flags.threads, .is_for_pytorch = options.is_for_pytorch});
  }
  io::write_text(flags.output, page);
  if (flags.output != "-") print(fmt::format("wrote {}\n", io::printable(flags.output)));
}

}  // namespace

void add_report_command(CLI::App& app) {
  const auto flags = std::make_shared<ReportFlags>();
  CLI::App& command = *app.add_subcommand("report", "Writes a plan as one HTML page that works offline");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  add_value(command, "-o,--output", "FILE", flags->output,
            "Where to write the page, or - to print it; by default plan.html");
  add_value(command, "--title", "TEXT", flags->title, "The page's title; by default the plan file's name");
  command.add_flag("--no-compare", flags->skips_comparison,
                   "Leaves out the hand-written strategies, each of which is planned afresh");
  add_threads_flag(command, flags->threads, "Threads for planning; the result does not depend on it");
  command.footer("Example:\n  dtplan report plan.json -o plan.html");
  command.callback([flags, &command] { write_report(*flags, command); });
}

}  // namespace dtplan::app
