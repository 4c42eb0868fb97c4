#include "app/commands/commands.h"
#include "app/commands/priced_plan.h"
#include "app/flags/flag_values.h"
#include "app/flags/recorded_flags.h"
#include "app/output/layout_code.h"

namespace dtplan::app {
namespace {

struct EmitFlags {
  std::string plan = "plan.json";
  std::string target;
};

/// The search that gives the trainer a plan of the same job.
std::string search_for(Trainer trainer, const Plan& plan, const std::string& path) {
  const io::Origin origin = io::is_stream(path) ? io::Origin{} : io::open_origin(path);
  const bool has_graph = !origin.graph.empty() && !io::is_stream(origin.graph);
  std::string command = fmt::format("dtplan search {} --gpus {} --target {}",
                                    shell_quoted(has_graph ? origin.graph.lexically_normal().string() : path),
                                    plan.mesh.gpu_count(), to_string(trainer));
  for (const io::Origin::Option& option : origin.options) {
    if (option.flag != "--cluster" &&
        (!has_graph || !shapes_the_graph(option.flag) || option.flag == "--pin"))
      continue;
    command += " " + option.flag + (option.value ? " " + shell_quoted(*option.value) : "");
  }
  if (has_graph && origin.gives("--settings") && !origin.gives("--batch")) {
    const DecoderFacts facts(*plan.step);
    command += fmt::format(" --batch {} --seq {}", facts.batch, facts.length);
  }
  return command + " -o plan.json";
}

std::string emitted_code(const EmitFlags& flags) {
  ProgressLine progress("reading the plan");
  const PricedPlan open = open_priced(flags.plan, 1, progress);
  if (const std::optional<Trainer> trainer = trainer_named(flags.target)) {
    try {
      return io::settings_text(open.planned.plan, *trainer);
    } catch (const Rejection& rejection) {
      throw Rejection("{} cannot run {}: {}. This finds a plan that it can: {}", flags.target, flags.plan,
                      rejection.what(), search_for(*trainer, open.planned.plan, flags.plan));
    }
  }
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
      *app.add_subcommand("emit", "Prints a trainer's settings, or the weights' layout as Python");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  add_value(command, "--to", "NAME", flags->target,
            "A trainer, a parallelize_module plan (torch-tp), or PartitionSpecs (jax)")
      ->transform(CLI::IsMember({"torchtitan", "megatron", "torch-tp", "jax"}, CLI::ignore_case))
      ->required();
  command.footer("Example:\n  dtplan emit plan.json --to torch-tp > layout.py");
  command.callback([flags] { print(emitted_code(*flags)); });
}

}  // namespace dtplan::app
