#include "app/commands/commands.h"
#include "app/output/terminal.h"
#include "planner/io/documents.h"
#include "planner/io/plans/program_json.h"
#include "planner/plan/pytorch_limits.h"
#include "planner/plan/verify.h"
#include "planner/plan/xla_limits.h"

namespace dtplan::app {
namespace {

void lower_file(const std::string& path) {
  Plan plan = std::get<Plan>(io::open_plan(path).contents);
  print(io::in_file(path, [&] {
    const Program program = reprice(plan);
    if (program.cluster.framework.is_annotated) {
      check_xla_can_run(program);
      return io::annotations_to_json(program);
    }
    check_pytorch_can_run(program);
    return io::program_to_json(program);
  }));
}

}  // namespace

void add_lower_command(CLI::App& app) {
  const auto path = std::make_shared<std::string>("plan.json");
  CLI::App& command =
      *app.add_subcommand("lower", "Prints a plan as the program that the Python package runs");
  command.add_option("PLAN", *path, "A plan file; by default plan.json");
  command.footer("Example:\n  dtplan lower plan.json > program.json");
  command.callback([path] { lower_file(*path); });
}

}  // namespace dtplan::app
