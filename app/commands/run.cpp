
#include <cstring>
#include <set>

#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/flags/rank_flags.h"
#include "app/flags/recorded_flags.h"
#include "app/output/gpu_results.h"
#include "app/output/run_results.h"
#include "planner/base/limits.h"
#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/io/graphs/pt2_archive.h"
#include "planner/io/graphs/safetensors.h"
#include "planner/plan/verify.h"
#include "planner/step/passes/passes.h"
#include "runtime/check/gradient_check.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"
#include "runtime/check/runnable.h"
#include "runtime/gpu/ranks.h"

namespace dtplan::app {
namespace {

struct RunFlags {
  PlanningFlags planning;
  std::string file = "plan.json";
  RankFlags ranks;
  std::string inputs, expect, save, output, timeline;
  std::optional<int> replayed_rank;
  int timed_steps = 5;
  bool no_check = false;
  bool json = false;
  bool gradcheck = false;

  bool uses_gpus() const { return ranks.gpus > 0 || replayed_rank; }
  bool checks() const { return !no_check && !replayed_rank; }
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
  Program program = io::in_file(flags.file, [&] { return reprice(*plan); });
  return {std::move(*plan), std::move(program)};
}

NamedArrays weights_in(const io::Path& archive) {
  if (archive.empty()) return {};
  if (!io::Pt2Archive::is_archive(archive)) {
    logging::warn("{}, which held the weights, is gone; those that --inputs lacks are seeded",
                  archive.string());
    return {};
  }
  return io::in_file(archive, [&] { return io::Pt2Archive(archive).weights(); });
}

NamedArrays tensors_in(const std::string& path, const io::NamedDTypes& wanted) {
  return path.empty() ? NamedArrays{} : io::read_safetensors_for(path, wanted);
}

/// The command that was given, less its flags for GPUs, as a shell would take it.
std::string cpu_command(const CLI::App& command) {
  const auto quoted = [](const std::string& word) {
    const auto is_plain = [](unsigned char c) {
      return std::isalnum(c) != 0 || std::strchr("_./=,+:@-", c) != nullptr;
    };
    return !word.empty() && std::ranges::all_of(word, is_plain) ? word : shell_quoted(word);
  };
  const std::set<std::string> left_out = {"--gpus",     "--transport", "--replay-rank",
                                          "--timeline", "--steps",     "--no-check"};
  std::string text = "dtplan run";
  for (const CLI::Option* option : command.get_options()) {
    if (left_out.contains(option->get_name())) continue;
    for (const std::string& value : option->results()) {
      if (!option->get_positional()) text += " " + option->get_name();
      if (option->get_expected_max() > 0) text += " " + quoted(value);
    }
  }
  return text;
}

void check_flags(const RunFlags& flags, const CLI::App& command) {
  for (const char* name : {"--timeline", "--steps", "--no-check"}) {
    if (command.count(name) > 0 && !flags.uses_gpus())
      throw InputError("{} is for runs on GPUs; add --gpus N", name);
  }
  if (flags.ranks.transport == "nccl" && !flags.uses_gpus())
    throw InputError("NCCL runs only between GPUs; add --gpus N, or leave --transport out");
  if (!flags.timeline.empty() && flags.timed_steps == 0)
    throw InputError("--timeline needs a timed step; raise --steps");
}

/// One `dtplan run`. Under a launcher every process does all of it, but only the first writes anything.
class Run {
 public:
  Run(const RunFlags& flags, const CLI::App& command)
      : flags_(flags),
        origin_(origin_of(command, flags.file)),
        driver_(flags.uses_gpus()
                    ? &require_gpus("leave out --gpus to run on CPU ranks: " + cpu_command(command))
                    : nullptr),
        world_(runtime::mpi::join_launched_job(flags.ranks.timeout())) {}

  void run_and_print() {
    std::vector<std::string> failures;
    try {
      const auto [planned, report] = run();
      if (leads()) print((flags_.json ? run_json : run_text)(planned.plan, planned.program, report));
      failures = report.failures;
    } catch (const Rejection& rejection) {
      if (flags_.json && leads()) print(rejection_json(rejection));
      throw;
    }
    if (!failures.empty() && leads()) throw Rejection("{}", join(failures, "; "));
  }

 private:
  bool leads() const { return !world_ || world_->rank() == 0; }

  std::pair<PlannedProgram, RunReport> run() {
    ProgressLine progress("reading the graph");
    io::Document document = flags_.planning.open(flags_.file);
    PlannedProgram planned = plan_for(flags_, document, progress);
    const Plan& plan = planned.plan;
    if (leads()) flags_.planning.trace(planned, flags_.json);
    check_fits(planned);
    if (!flags_.output.empty() && leads()) {
      io::write_text(
          flags_.output,
          io::plan_text(plan, document.weights, io::folder_of_output(flags_.output),
                        flags_.planning.threads(),
                        std::holds_alternative<Model>(document.contents) ? origin_ : document.origin));
    }
    progress.show(fmt::format("running on {} {} ranks", flags_.replayed_rank ? 1 : plan.mesh.gpu_count(),
                              driver_ != nullptr ? "GPU" : "CPU"));
    RunReport report = flags_.checks() ? prove(planned, document.weights) : only_time(planned);
    if (!flags_.save.empty() && leads()) io::write_safetensors(flags_.save, report.outputs);
    if (!flags_.timeline.empty() && leads())
      io::write_text(flags_.timeline, timeline_text(planned.program, *report.gpu));
    return {std::move(planned), std::move(report)};
  }

  void check_fits(const PlannedProgram& planned) const {
    const auto& [plan, program] = planned;
    const int ranks = plan.mesh.gpu_count();
    if (flags_.checks())
      runtime::check_runnable(program, {world_ ? world_->local_size() : 0, driver_ != nullptr});
    runtime::check_bodies(program);
    if (flags_.replayed_rank) {
      if (world_) throw InputError("--replay-rank runs one rank alone; start it without mpirun or srun");
      if (*flags_.replayed_rank >= ranks)
        throw InputError("there is no rank {}: mesh {} has ranks 0 to {}", *flags_.replayed_rank,
                         to_string(plan.mesh), ranks - 1);
    } else if (world_) {
      runtime::mpi::check_job(*world_, program);
    } else if (ranks > limits::kCpuRanks) {
      throw MachineError(
          "the mesh has {} ranks, and at most {} run in one process; use mpirun, or --replay-rank", ranks,
          limits::kCpuRanks);
    }
    if (flags_.ranks.gpus > ranks && leads())
      logging::warn("mesh {} has {} ranks, so no more GPUs than that are used", to_string(plan.mesh), ranks);
  }

  runtime::gpu::RunOptions gpu_options(int timed_steps) const {
    return {flags_.ranks.pool(world_.get()), flags_.ranks.transport_kind(), timed_steps,
            flags_.planning.seed()};
  }

  RunReport only_time(const PlannedProgram& planned) const {
    const auto& [plan, program] = planned;
    const runtime::gpu::RunOptions options = gpu_options(flags_.timed_steps);
    RunReport report;
    report.is_checked = false;
    report.gpu = flags_.replayed_rank
                     ? runtime::gpu::replay_rank(*driver_, program, *flags_.replayed_rank, options)
                     : runtime::gpu::run_on_gpus(*driver_, program, nullptr, options).measurement;
    return report;
  }

  RunReport prove(const PlannedProgram& planned, const io::Path& weights) const {
    const Plan& plan = planned.plan;
    const Program& program = planned.program;
    const NamedArrays expected = tensors_in(flags_.expect, io::output_dtypes(plan.graph()));
    if (!flags_.expect.empty() && expected.empty())
      throw InputError("{} holds no tensor to expect", flags_.expect);
    const uint64_t seed = flags_.planning.seed();
    const std::vector<Array> inputs = runtime::gather_inputs(
        plan, tensors_in(flags_.inputs, io::input_dtypes(plan.graph())), weights_in(weights), seed);
    std::optional<GpuMeasurement> measured;
    const auto launch = [&](const runtime::Observer& observer) {
      if (driver_ == nullptr) {
        const runtime::cpu::RankOptions options{flags_.ranks.transport == "symmetric",
                                                flags_.ranks.timeout()};
        return world_ ? runtime::mpi::run_as_rank(*world_, program, inputs, seed, options)
                      : runtime::cpu::run_on_threads(program, inputs, seed, observer, options);
      }
      runtime::gpu::GpuRun run = runtime::gpu::run_on_gpus(
          *driver_, program, &inputs, gpu_options(observer ? 0 : flags_.timed_steps), observer);
      if (!observer) measured = std::move(run.measurement);
      if (world_) run.results.ranks = world_->gather_results(run.results.ranks[world_->rank()]);
      return std::move(run.results);
    };
    RunReport report = runtime::prove(program, inputs, expected, seed, {launch, !world_});
    report.gpu = std::move(measured);
    if (flags_.gradcheck) runtime::check_gradients(program, inputs, seed, report);
    return report;
  }

  const RunFlags& flags_;
  io::Origin origin_;
  runtime::gpu::Driver* driver_;
  std::unique_ptr<runtime::mpi::World> world_;
};

}  // namespace

void add_run_command(CLI::App& app) {
  const auto flags = std::make_shared<RunFlags>();
  CLI::App& command = *app.add_subcommand(
      "run", "Executes a plan on CPU ranks or GPUs, and compares it with the unsharded run");
  command.add_option("FILE", flags->file, "A plan, or a graph to plan first; by default plan.json");
  flags->planning.add_to(command);
  add_value(command, "--inputs", "FILE", flags->inputs,
            "Whole input tensors, as safetensors; by default they are seeded");
  add_value(command, "--expect", "FILE", flags->expect, "Outputs to compare with as well, as safetensors");
  add_value(command, "--save", "FILE", flags->save,
            "Writes the sharded run's outputs, put together, as safetensors");
  add_value(command, "-o,--output", "FILE", flags->output, "Writes the plan that was run");
  command.add_flag("--gradcheck", flags->gradcheck,
                   "Runs in float64, and holds the gradients to finite differences");
  flags->ranks.add_to(command, "Runs on this many GPUs; ranks share them if there are fewer");
  add_value(command, "--steps", "N", flags->timed_steps, "How many steps to time on GPUs; by default 5")
      ->transform(count_between(0, 1000));
  add_value(command, "--timeline", "FILE", flags->timeline,
            "Writes a step on GPUs, and its prediction, for Perfetto");
  CLI::Option* no_check =
      command.add_flag("--no-check", flags->no_check, "Only times it, on inputs seeded on the GPUs");
  CLI::Option* replay = add_value(command, "--replay-rank", "R", flags->replayed_rank,
                                  "Times this rank alone on one GPU, without its collectives")
                            ->transform(count_between(0, INT32_MAX));
  for (const char* needs_values : {"--inputs", "--expect", "--save", "--gradcheck"}) {
    no_check->excludes(needs_values);
    replay->excludes(needs_values);
  }
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer("Example:\n  dtplan run examples/tiny/llama-train.pt2 --mesh dp=2,tp=2 --strategy fsdp+tp");
  command.callback([flags, &command] {
    check_flags(*flags, command);
    claim_outputs(command,
                  {{flags->output, OutputKind::plan},
                   {flags->save, OutputKind::tensors, "--save"},
                   {flags->timeline, OutputKind::timeline, "--timeline"}},
                  {flags->file});
    Run(*flags, command).run_and_print();
  });
}

}  // namespace dtplan::app
