#include "app/commands.h"
#include "app/recorded_flags.h"
#include "planner/compare/following.h"
#include "planner/io/baselines.h"
#include "planner/io/results/check_reports.h"

namespace dtplan::app {
namespace {

using Status = Verdict::Status;

struct CheckFlags {
  PlanningFlags planning;
  std::vector<std::string> baselines, tolerances;
  std::string graph, output, junit, markdown;
  bool update = false;
  bool json = false;
};

/// As much of a baseline as this build can make sense of.
struct Baseline {
  io::Origin origin;
  std::optional<PlannedProgram> planned{};
  std::string fault{};  ///< Why it has no plan, or no program.
};

Baseline open_baseline(const io::Path& path, bool will_replace) {
  Baseline baseline;
  try {
    io::Document document = io::open_old_plan(path);
    baseline = {std::move(document.origin), PlannedProgram{std::get<Plan>(std::move(document.contents)), {}}};
  } catch (const Error& error) {
    baseline = {io::open_origin(path), std::nullopt, error.what()};
    if (!will_replace) throw InputError("{}. To replace it, add --update", error.what());
    return baseline;
  }
  try {
    baseline.planned->program = lower(baseline.planned->plan);
  } catch (const Rejection& rejection) {
    baseline.fault = fmt::format("today's rules reject the baseline, so only its totals are compared: {}",
                                 rejection.what());
  }
  return baseline;
}

void check_can_be_read_again(const io::Origin& origin) {
  if (origin.graph.empty() || origin.graph == io::kStandardInput)
    throw InputError("it does not record its graph's path; name the graph with --graph");
  if (!io::is_there(origin.graph)) {
    throw InputError("its graph, {}, is not there; write it again, or name it with --graph",
                     origin.graph.lexically_normal().string());
  }
}

class Checker {
 public:
  Checker(const CheckFlags& flags, const CLI::App& command)
      : flags_(flags), given_(origin_of(command, flags.graph)) {
    for (const std::string& text : flags.tolerances)
      at_place([] { return "--tolerance"; }, [&] { results_.tolerances.set(text); });
  }

  io::CheckResults check_all() {
    ProgressLine progress("looking for baselines");
    for (const io::Path& path : io::find_baselines(flags_.baselines)) {
      try {
        results_.verdicts.push_back(check(path, progress));
      } catch (const Rejection& nothing_fits) {
        results_.verdicts.push_back({path.string(), Status::failed, {}, {}, false, nothing_fits.what()});
      } catch (const InputError& error) {
        results_.verdicts.push_back({path.string(), Status::broken, {}, {}, false, error.what()});
      }
    }
    return std::move(results_);
  }

 private:
  Verdict check(const io::Path& path, ProgressLine& progress) const {
    progress.show("reading " + path.string());
    const Baseline baseline = open_baseline(path, flags_.update);
    if (given_.graph.empty()) check_can_be_read_again(baseline.origin);
    const RecordedFlags recorded(baseline.origin, given_, flags_.planning.threads());
    io::Origin origin = recorded.origin();
    io::Document document = recorded.planning().open(origin.graph);
    const bool is_sound = baseline.fault.empty();
    const Guide guide{is_sound ? &*baseline.planned : nullptr, Guide::Where::costs_tie};
    const PlannedProgram planned =
        recorded.planning().plan(std::move(document.model()), origin.graph, progress, {}, guide);

    Verdict verdict{path.string()};
    if (baseline.planned) {
      PlanDiff diff = is_sound ? diff_plans(*baseline.planned, planned)
                               : diff_totals(baseline.planned->plan, planned.plan);
      diff.cost_model_moved = diff.cost_model_moved || !is_sound;
      verdict = judge(path.string(), std::move(diff), results_.tolerances);
    }
    verdict.note = baseline.fault;
    if (!flags_.update) return verdict;

    if (io::is_stream(origin.graph) && !baseline.origin.graph.empty()) origin.graph = baseline.origin.graph;
    const std::string text =
        io::plan_text(planned.plan, document.weights, path.parent_path(), flags_.planning.threads(), origin);
    verdict.status = text == io::read_text(path) ? Status::passed : Status::updated;
    if (verdict.status == Status::updated) io::write_text(path, text);
    return verdict;
  }

  const CheckFlags& flags_;
  io::Origin given_;
  io::CheckResults results_;
};

void check_baselines(const CheckFlags& flags, const CLI::App& command) {
  using Form = std::string (*)(const io::CheckResults&);
  std::vector<std::pair<std::string, Form>> reports = {
      {flags.output, io::check_json}, {flags.junit, io::check_junit}, {flags.markdown, io::check_markdown}};
  if (flags.json) reports.emplace_back("-", io::check_json);
  const auto printed = std::ranges::count(reports, "-", &std::pair<std::string, Form>::first);
  if (printed > 1) throw InputError("only one form can go to standard output; name a file for the others");
  if (flags.update && std::ranges::any_of(flags.baselines, io::is_stream))
    throw InputError("--update cannot rewrite a stream; name the baseline's file");
  for (const auto& [path, form] : reports) io::check_report_destination(path);

  const io::CheckResults results = Checker(flags, command).check_all();
  if (printed == 0) print(io::check_text(results, stdout_has_colour()));
  for (const auto& [path, form] : reports) {
    if (path == "-") {
      print(form(results));
    } else if (!path.empty()) {
      io::write_text(path, form(results));
    }
  }
  const auto broken = std::ranges::find(results.verdicts, Status::broken, &Verdict::status);
  if (broken != results.verdicts.end()) {
    const bool names_it = broken->note.starts_with(broken->baseline);
    throw InputError("{}{}", names_it ? "" : broken->baseline + ": ", broken->note);
  }
  if (results.number_of(Status::failed) > 0) {
    throw Rejection("{}{}", results.tally(),
                    flags.update ? "" : "; if the change is meant, run again with --update");
  }
}

}  // namespace

void add_check_command(CLI::App& app) {
  const auto flags = std::make_shared<CheckFlags>();
  CLI::App& command =
      *app.add_subcommand("check", "Plans committed baselines again, and fails if a cost grew");
  command.add_option("BASELINE", flags->baselines, "Plan files, or folders of them")->required();
  command
      .add_option("--graph", flags->graph, "Plans this graph, in place of the one that a baseline records")
      ->type_name("FILE");
  command
      .add_option("--tolerance", flags->tolerances,
                  "How far costs may grow: 1% by default, or for each as time=2%,bytes=0,memory=5%")
      ->type_name("PERCENT")
      ->allow_extra_args(false);
  command.add_flag("--update", flags->update, "Rewrites the baselines, and accepts what grew");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.add_option("-o,--output", flags->output, "Also writes the JSON")->type_name("FILE");
  command.add_option("--junit", flags->junit, "Also writes JUnit XML; - prints it")->type_name("FILE");
  command.add_option("--markdown", flags->markdown, "Also writes Markdown for a pull request; - prints it")
      ->type_name("FILE");
  const size_t own_options = command.get_options().size();
  flags->planning.add_to(command);
  command.remove_option(command.get_option("--trace"));
  const std::vector<CLI::Option*> options = command.get_options();
  for (size_t index = own_options; index < options.size(); ++index)
    options[index]->group("In place of what a baseline records");
  command.footer(
      "Examples:\n  dtplan check plans/\n  dtplan check plans/ --tolerance memory=0 --junit check.xml "
      "--markdown "
      "check.md\n  dtplan check plans/ --update");
  command.callback([flags, &command] { check_baselines(*flags, command); });
}

}  // namespace dtplan::app
