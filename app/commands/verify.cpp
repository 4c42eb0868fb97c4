#include "planner/plan/verify.h"

#include "app/commands/commands.h"
#include "app/output/run_results.h"
#include "app/output/terminal.h"
#include "planner/io/documents.h"

namespace dtplan::app {
namespace {

struct VerifyFlags {
  std::string plan = "plan.json";
  bool json = false;
};

void verify_file(const VerifyFlags& flags) {
  try {
    Plan plan = std::get<Plan>(io::open_plan(flags.plan, {.judges_summary = true}).contents);
    plan.summary.overheads = io::in_file(flags.plan, [&] { return verify(plan); }).summary.overheads;
    print(flags.json ? verified_json(plan) : verified_text(plan));
  } catch (const Rejection& rejection) {
    if (flags.json) print(rejection_json(rejection));
    throw;
  }
}

}  // namespace

void add_verify_command(CLI::App& app) {
  const auto flags = std::make_shared<VerifyFlags>();
  CLI::App& command =
      *app.add_subcommand("verify", "Checks that a plan is legal and adds up, without searching or running");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer("Example:\n  dtplan verify plan.json");
  command.callback([flags] { verify_file(*flags); });
}

}  // namespace dtplan::app
