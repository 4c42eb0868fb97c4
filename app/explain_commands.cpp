#include <spdlog/spdlog.h>

#include "app/commands.h"
#include "app/terminal.h"
#include "planner/base/parallel.h"
#include "planner/base/text.h"
#include "planner/explain/subjects.h"
#include "planner/io/diff_text.h"
#include "planner/io/documents.h"
#include "planner/io/explain_json.h"
#include "planner/io/explain_text.h"
#include "planner/io/layout_code.h"
#include "planner/io/report/page.h"

namespace dtplan::app {
namespace {

struct ExplainFlags {
  std::string plan = "plan.json";
  std::string name;
  std::vector<std::string> what_ifs;
  ExplainOptions options{.threads = available_threads()};
  bool json = false;
};

struct ReportFlags {
  std::string plan = "plan.json";
  std::string output = "plan.html";
  std::string title;
  int threads = available_threads();
  bool skips_comparison = false;
};

struct EmitFlags {
  std::string plan = "plan.json";
  std::string target;
};

/// A plan file, and how to plan it again.
struct OpenPlan {
  PlannedProgram planned;
  PlanOptions options;
};

OpenPlan open_priced(const std::string& path, int threads, ProgressLine& progress) {
  io::Document document = io::open_plan(path);
  Plan& plan = std::get<Plan>(document.contents);
  Program program = io::in_file(path, [&] { return lower(plan); });
  program.summary.lower_bound = std::min(plan.summary.lower_bound, program.summary.objective);
  if (program.summary != plan.summary)
    spdlog::warn("{} records other costs than this dtplan gives it; these are this dtplan's", path);
  plan.summary = program.summary;

  PlanOptions options{plan.cluster, plan.memory_limit, plan.strategy, plan.seed, threads};
  options.is_explicit = plan.is_explicit;

  options.on_progress = [&progress](const std::string& doing) { progress.show(doing); };
  const auto given = [&](std::string_view flag) -> std::string {
    const auto option = std::ranges::find(document.origin.options, flag, &io::Origin::Option::flag);
    return option == document.origin.options.end() ? "auto" : lowercase(option->value.value_or(""));
  };
  options.is_for_pytorch = given("--target") == "torch";
  // What the user left to the planner is the planner's again.
  const auto was_fixed = [&](std::string_view flag) {
    return options.is_for_pytorch || given(flag) != "auto";
  };
  const Recipe& recipe = plan.recipe;
  options.recipes = {recipe.optimizer, recipe.is_mixed, recipe.is_fused, {}, {}};
  if (was_fixed("--microbatches")) options.recipes.microbatches = recipe.microbatches;
  if (was_fixed("--recompute"))
    options.recipes.recompute = recipe.recomputed_blocks > 0 ? recipe.recompute : recipe.others;
  return {{std::move(plan), std::move(program)}, std::move(options)};
}

std::string matches_text(const PlanIndex& index, const std::vector<Explanation>& explanations,
                         bool is_listed) {
  if (is_listed) return io::subjects_text(index, explanations) + "\nName one to see why it is placed so.\n";
  std::string text;
  for (const Explanation& one : explanations)
    text += (text.empty() ? "" : "\n\n") + io::explanation_text(index, one);
  return text;
}

/// `what_if` is how the plan differs from the file's, if it does.
std::string explained(const PlannedProgram& planned, const PlanDiff* what_if, const ExplainFlags& flags) {
  const PlanIndex index(planned);
  const AxisRoles roles(index);
  const std::string difference =
      what_if == nullptr
          ? ""
          : io::diff_text(*what_if) + io::layout_text("layout with the pin", layout_words(roles));
  if (flags.name.empty() && flags.json) return io::explain_json(roles, nullptr, what_if);
  if (flags.name.empty())
    return what_if != nullptr ? difference : io::overview_text(index, overview_of(roles));

  constexpr int kMostInFull = 4;
  const std::vector<std::vector<TensorId>> groups = group_alike(index, tensors_matching(index, flags.name));
  const bool is_listed = !flags.json && count(groups) > kMostInFull;
  ExplainOptions options = flags.options;
  options.most_searched = is_listed ? 0 : count(groups);
  const std::vector<Explanation> explanations = explain(roles, groups, options);
  if (flags.json) return io::explain_json(roles, &explanations, what_if);
  return difference + (difference.empty() ? "" : "\n") + matches_text(index, explanations, is_listed);
}

std::string explain_plan(ExplainFlags flags) {
  ProgressLine progress("explaining the plan");
  const OpenPlan open = open_priced(flags.plan, flags.options.threads, progress);
  flags.options.is_for_pytorch = open.options.is_for_pytorch;
  if (flags.what_ifs.empty()) return explained(open.planned, nullptr, flags);
  const PlannedProgram pinned = at_place(
      [] { return "--what-if"; }, [&] { return plan_with_pins(open.planned, flags.what_ifs, open.options); });
  const PlanDiff diff = diff_plans(open.planned, pinned);
  return explained(pinned, &diff, flags);
}

void write_report(const ReportFlags& flags) {
  const bool is_printed = flags.output == "-";
  if (!is_printed) io::check_page_destination(flags.output);
  std::string page;
  {
    ProgressLine progress("reading the plan");
    const auto [planned, options] = open_priced(flags.plan, flags.threads, progress);
    // What planning would warn of, it did when the plan was made.
    if (spdlog::get_level() > spdlog::level::debug) spdlog::set_level(spdlog::level::err);
    const std::vector<Rival> rivals =
        flags.skips_comparison ? std::vector<Rival>() : plan_rivals(planned.plan, options);
    progress.show("pricing the runners-up");
    const std::string title = flags.title.empty() ? io::Path(flags.plan).filename().string() : flags.title;
    page = io::report_page(planned, title, rivals,
                           {.threads = flags.threads, .is_for_pytorch = options.is_for_pytorch});
  }
  if (!is_printed) io::write_atomically(flags.output, page);
  print(is_printed ? page : fmt::format("wrote {}\n", flags.output));
}

std::string emitted_code(const EmitFlags& flags) {
  ProgressLine progress("reading the plan");
  const OpenPlan open = open_priced(flags.plan, 1, progress);
  const PlanIndex index(open.planned);
  return (flags.target == "jax" ? io::jax_code : io::torch_tp_code)(AxisRoles(index));
}

void add_threads(CLI::App& command, int& threads) {
  command.add_option("--threads", threads, "Threads for planning; the result does not depend on it")
      ->type_name("N")
      ->check(CLI::Range(1, 1024).description(""));
}

}  // namespace

void add_explain_command(CLI::App& app) {
  const auto flags = std::make_shared<ExplainFlags>();
  CLI::App& command =
      *app.add_subcommand("explain", "Says what a plan does, and why an op or a tensor is placed so");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  command.add_option("NAME", flags->name,
                     "A tensor, weight, module or operator, or a glob; by default the whole plan");
  command
      .add_option("--what-if", flags->what_ifs,
                  "Plans again with this pin, and shows the difference; may be repeated")
      ->type_name("GLOB=PLACEMENT")
      ->allow_extra_args(false);
  command
      .add_option("--runners-up", flags->options.runners_up, "How many other choices to price; by default 4")
      ->type_name("N")
      ->check(CLI::Range(1, 63).description(""));
  add_threads(command, flags->options.threads);
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer(
      "Examples:\n  dtplan explain plan.json\n  dtplan explain plan.json '*.q_proj.weight'\n"
      "  dtplan explain plan.json --what-if '*.q_proj.weight=R,S(0)'");
  command.callback([flags] { print(explain_plan(*flags)); });
}

void add_report_command(CLI::App& app) {
  const auto flags = std::make_shared<ReportFlags>();
  CLI::App& command = *app.add_subcommand("report", "Writes a plan as one HTML page that works offline");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  command
      .add_option("-o,--output", flags->output,
                  "Where to write the page, or - to print it; by default plan.html")
      ->type_name("FILE");
  command.add_option("--title", flags->title, "The page's title; by default the plan file's name")
      ->type_name("TEXT");
  command.add_flag("--no-compare", flags->skips_comparison,
                   "Leaves out the hand-written strategies, each of which is planned afresh");
  add_threads(command, flags->threads);
  command.footer("Example:\n  dtplan report plan.json -o plan.html");
  command.callback([flags] { write_report(*flags); });
}

void add_emit_command(CLI::App& app) {
  const auto flags = std::make_shared<EmitFlags>();
  CLI::App& command =
      *app.add_subcommand("emit", "Prints the weights' layout as Python, for your own training loop");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  command.add_option("--to", flags->target, "A parallelize_module plan (torch-tp), or PartitionSpecs (jax)")
      ->type_name("NAME")
      ->transform(CLI::IsMember({"torch-tp", "jax"}, CLI::ignore_case))
      ->required();
  command.footer("Example:\n  dtplan emit plan.json --to torch-tp > layout.py");
  command.callback([flags] { print(emitted_code(*flags)); });
}

}  // namespace dtplan::app
