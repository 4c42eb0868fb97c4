#include <spdlog/spdlog.h>

#include "app/commands.h"
#include "app/planning_flags.h"
#include "planner/base/text.h"
#include "planner/io/pt2_archive.h"
#include "planner/io/results.h"
#include "planner/io/safetensors.h"
#include "planner/passes/backward.h"
#include "planner/plan/verify.h"
#include "runtime/gradient_check.h"
#include "runtime/inputs.h"
#include "runtime/proof.h"

namespace dtplan::app {
namespace {

struct RunFlags {
  PlanningFlags planning;
  std::string file = "plan.json";
  std::string inputs, expect, save, output;
  int gpus = 0;
  bool json = false;
  bool gradcheck = false;
};

PlannedProgram plan_for(const RunFlags& flags, io::Document& document, ProgressLine& progress) {
  Plan* plan = std::get_if<Plan>(&document.contents);
  if (flags.gradcheck) {
    if (plan != nullptr)
      throw InputError("--gradcheck plans the graph anew in float64; name the graph, not the plan {}",
                       flags.file);
    document.model().graph = in_float64(document.model().graph, document.model().rules.registry);
  }
  if (plan == nullptr)
    return flags.planning.plan(std::move(std::get<Model>(document.contents)), flags.file, progress);
  flags.planning.refuse_for_finished_plan(flags.file);
  Program program = io::in_file(flags.file, [&] { return verify(*plan); });
  return {std::move(*plan), std::move(program)};
}

NamedArrays weights_in(const io::Path& archive) {
  if (archive.empty()) return {};
  if (!io::Pt2Archive::is_archive(archive)) {
    spdlog::warn("{}, which held the weights, is gone; those that --inputs lacks are seeded",
                 archive.string());
    return {};
  }
  return io::in_file(archive, [&] { return io::Pt2Archive(archive).weights(); });
}

NamedArrays tensors_in(const std::string& path) {
  return path.empty() ? NamedArrays{} : io::read_safetensors(path);
}

std::pair<Plan, RunReport> run_plan(const RunFlags& flags) {
  if (flags.gpus > 0)
    throw MachineError("this build has no CUDA backend; leave out --gpus to run on CPU ranks");
  if (!flags.output.empty()) io::check_plan_destination(flags.output);
  ProgressLine progress("reading the graph");
  io::Document document = flags.planning.open(flags.file);
  PlannedProgram planned = plan_for(flags, document, progress);
  auto& [plan, program] = planned;
  flags.planning.trace(planned, flags.json);
  runtime::check_runnable(plan, program);
  if (!flags.output.empty()) {
    io::write_atomically(flags.output,
                         io::plan_text(plan, document.weights, io::Path(flags.output).parent_path(),
                                       flags.planning.threads()));
  }

  progress.show(fmt::format("running on {} CPU ranks", plan.mesh.rank_count()));
  const NamedArrays expected = tensors_in(flags.expect);
  if (!flags.expect.empty() && expected.empty())
    throw InputError("{} holds no tensor to expect", flags.expect);
  const uint64_t seed = flags.planning.seed();
  const std::vector<Array> inputs =
      runtime::gather_inputs(plan, tensors_in(flags.inputs), weights_in(document.weights), seed);
  RunReport report = runtime::prove(plan, program, inputs, expected, seed);
  if (flags.gradcheck) runtime::check_gradients(plan, inputs, seed, report);
  if (!flags.save.empty()) io::write_safetensors(flags.save, report.outputs);
  return {std::move(plan), std::move(report)};
}

void run_and_print(const RunFlags& flags) {
  std::vector<std::string> failures;
  try {
    const auto [plan, report] = run_plan(flags);
    print(flags.json ? io::run_json(plan, report) : io::run_text(plan, report));
    failures = report.failures;
  } catch (const Rejection& rejection) {
    if (flags.json) print(io::rejection_json(rejection));
    throw;
  }
  if (!failures.empty()) throw Rejection("{}", join(failures, "; "));
}

}  // namespace

void add_run_command(CLI::App& app) {
  const auto flags = std::make_shared<RunFlags>();
  CLI::App& command =
      *app.add_subcommand("run", "Executes a plan on CPU ranks, and compares it with the unsharded run");
  command.add_option("FILE", flags->file, "A plan, or a graph to plan first; by default plan.json");
  flags->planning.add_to(command);
  command
      .add_option("--inputs", flags->inputs,
                  "Whole input tensors, as safetensors; by default they are seeded")
      ->type_name("FILE");
  command.add_option("--expect", flags->expect, "Outputs to compare with as well, as safetensors")
      ->type_name("FILE");
  command.add_option("--save", flags->save, "Writes the sharded run's outputs, put together, as safetensors")
      ->type_name("FILE");
  command.add_option("-o,--output", flags->output, "Writes the plan that was run")->type_name("FILE");
  command.add_flag("--gradcheck", flags->gradcheck,
                   "Runs in float64, and holds the gradients to finite differences");
  command.add_option("--gpus", flags->gpus)->check(CLI::PositiveNumber)->group("");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer("Example:\n  dtplan run examples/tiny/llama-train.pt2 --mesh dp=2,tp=2 --strategy fsdp+tp");
  command.callback([flags] { run_and_print(*flags); });
}

}  // namespace dtplan::app
