#include <unistd.h>

#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/flags/recorded_flags.h"
#include "app/output/check_reports.h"
#include "planner/compare/following.h"
#include "planner/io/baselines.h"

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
  if (std::error_code ignored; !io::is_there(path) && std::filesystem::is_symlink(path, ignored))
    throw InputError("{} is a link to nothing; restore what it leads to, or remove it", path.string());
  Baseline baseline;
  try {
    io::Document document = io::open_plan(path);
    const Plan& plan = std::get<Plan>(document.contents);
    baseline = {std::move(document.origin), PlannedProgram{plan, Program{plan}}};
  } catch (const Error& error) {
    baseline = {io::open_origin(path), std::nullopt, error.what()};
    if (!will_replace) throw InputError("{} (--update replaces it)", error.what());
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

/// Whether the cluster is the preset that the baseline was priced on. A release may refit a preset, and that
/// is no change in the job.
bool names_same_preset(const io::Origin& recorded, const io::Origin& given) {
  const auto is_cluster_file = [](const io::Origin::Option& one) {
    return one.flag == "--cluster" && one.is_file;
  };
  return std::ranges::none_of(recorded.options, is_cluster_file) &&
         std::ranges::none_of(given.options, sets_prices, &io::Origin::Option::flag);
}

/// The graph as it is now, and the flags to plan it with.
struct Source {
  Source(const io::Origin& recorded, const io::Origin& given, int threads)
      : flags(recorded, given, threads), document(flags.planning().open(flags.origin().graph)) {}

  RecordedFlags flags;
  io::Document document;
};

/// A baseline may name another plan as its graph. That plan's copy would never change, so the way is followed
/// on to the graph itself.
std::unique_ptr<Source> open_source(const io::Path& baseline, const io::Origin& recorded,
                                    const io::Origin& given, int threads) {
  if (given.graph.empty()) check_can_be_read_again(recorded);
  auto source = std::make_unique<Source>(recorded, given, threads);
  for (std::vector<io::Path> plans = {baseline}; std::holds_alternative<Plan>(source->document.contents);) {
    const io::Origin origin = source->flags.origin();
    if (std::ranges::any_of(plans,
                            [&](const io::Path& plan) { return io::is_same_file(plan, origin.graph); })) {
      throw InputError(
          "its graph is the plan {} itself, so no change could ever fail it; write it again with 'dtplan "
          "plan "
          "GRAPH -o {}'",
          origin.graph.lexically_normal().string(), baseline.string());
    }
    if (!given.graph.empty()) break;
    plans.push_back(origin.graph);
    const io::Origin traced = traced_to_graph(source->document, origin);
    check_can_be_read_again(traced);
    source = std::make_unique<Source>(traced, io::Origin{}, threads);
  }
  return source;
}

class Checker {
 public:
  Checker(const CheckFlags& flags, const CLI::App& command)
      : flags_(flags), given_(origin_of(command, flags.graph)) {
    for (const std::string& text : flags.tolerances)
      at_place([] { return "--tolerance"; }, [&] { results_.tolerances.set(text); });
  }

  CheckResults check_all(const std::vector<io::Path>& baselines) {
    ProgressLine progress("checking");
    for (const io::Path& path : baselines) {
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
    const std::unique_ptr<Source> source =
        open_source(path, baseline.origin, given_, flags_.planning.threads());
    auto& [recorded, document] = *source;
    io::Origin origin = traced_to_graph(document, recorded.origin());
    const bool is_sound = baseline.fault.empty();
    const Guide guide{is_sound ? &*baseline.planned : nullptr, Guide::Where::costs_tie,
                      is_sound && !flags_.update && names_same_preset(baseline.origin, given_)};
    const PlannedProgram planned =
        recorded.planning().plan(std::move(document.model()), recorded.origin().graph, progress, {}, guide);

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
    if (verdict.status == Status::passed) return verdict;
    guard_outputs({{path, OutputKind::plan, "--update"}}, {origin.graph});
    io::write_text(path, text);
    return verdict;
  }

  const CheckFlags& flags_;
  io::Origin given_;
  CheckResults results_;
};

void check_baselines(const CheckFlags& flags, const CLI::App& command) {
  using Form = std::string (*)(const CheckResults&);
  std::vector<std::pair<std::string, Form>> reports = {
      {flags.output, check_json}, {flags.junit, check_junit}, {flags.markdown, check_markdown}};
  const auto is_printed = [](const auto& report) {
    return io::output_descriptor(report.first) == STDOUT_FILENO;
  };
  if (flags.json && !is_printed(reports[0])) reports.emplace_back("-", check_json);
  const auto printed = std::ranges::count_if(reports, is_printed);
  if (printed > 1) throw InputError("only one form can go to standard output; name a file for the others");
  if (flags.update && std::ranges::any_of(flags.baselines, io::is_stream))
    throw InputError("--update cannot rewrite a stream; name the baseline's file");
  const std::vector<io::Path> baselines = io::find_baselines(flags.baselines);
  claim_outputs(command,
                {{flags.output, OutputKind::comparison},
                 {flags.junit, OutputKind::junit, "--junit"},
                 {flags.markdown, OutputKind::markdown, "--markdown"},
                 {flags.json ? "-" : "", OutputKind::comparison, "--json"}},
                baselines);

  const CheckResults results = Checker(flags, command).check_all(baselines);
  if (printed == 0) print(check_text(results, stdout_has_colour()));
  for (const auto& [path, form] : reports) {
    if (!path.empty()) io::write_text(path, form(results));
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
  add_value(command, "--graph", "FILE", flags->graph,
            "Plans this graph, in place of the one that a baseline records");
  add_value(command, "--tolerance", "PERCENT", flags->tolerances,
            "How far costs may grow: 1% by default, or for each as time=2%,bytes=0,memory=5%")
      ->allow_extra_args(false);
  command.add_flag("--update", flags->update, "Rewrites the baselines, and accepts what grew");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  add_value(command, "-o,--output", "FILE", flags->output, "Also writes the JSON");
  add_value(command, "--junit", "FILE", flags->junit, "Also writes JUnit XML; - prints it");
  add_value(command, "--markdown", "FILE", flags->markdown,
            "Also writes Markdown for a pull request; - prints it");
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
