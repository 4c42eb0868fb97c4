#include "app/commands/commands.h"
#include "app/commands/priced_plan.h"
#include "app/flags/flag_values.h"
#include "app/output/layout_code.h"

namespace dtplan::app {
namespace {

struct EmitFlags {
  std::string plan = "plan.json";
  std::string target;
};

std::string emitted_code(const EmitFlags& flags) {
  ProgressLine progress("reading the plan");
  const PricedPlan open = open_priced(flags.plan, 1, progress);
  if (open.planned.plan.mesh.has_pipeline())
    throw Rejection("{} has a pipeline, which --to {} cannot express; plan with --pipeline none", flags.plan,
                    flags.target);
  const PlanIndex index(open.planned);
  return (flags.target == "jax" ? jax_code : torch_tp_code)(AxisRoles(index));
}

}  // namespace

void add_emit_command(CLI::App& app) {
  const auto flags = std::make_shared<EmitFlags>();
  CLI::App& command =
      *app.add_subcommand("emit", "Prints the weights' layout as Python, for your own training loop");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  add_value(command, "--to", "NAME", flags->target,
            "A parallelize_module plan (torch-tp), or PartitionSpecs (jax)")
      ->transform(CLI::IsMember({"torch-tp", "jax"}, CLI::ignore_case))
      ->required();
  command.footer("Example:\n  dtplan emit plan.json --to torch-tp > layout.py");
  command.callback([flags] { print(emitted_code(*flags)); });
}

}  // namespace dtplan::app
