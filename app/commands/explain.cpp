#include "app/commands/commands.h"
#include "app/commands/priced_plan.h"
#include "app/flags/flag_values.h"
#include "app/output/diff_results.h"
#include "app/output/explain_results.h"
#include "planner/base/parallel.h"
#include "planner/explain/replanning.h"
#include "planner/explain/subjects.h"

namespace dtplan::app {
namespace {

struct ExplainFlags {
  std::string plan = "plan.json";
  std::string name;
  std::vector<std::string> what_ifs;
  ExplainOptions options{.threads = available_threads()};
  bool json = false;
};

std::string matches_text(const PlanIndex& index, const std::vector<Explanation>& explanations,
                         bool is_listed) {
  if (is_listed) return subjects_text(index, explanations) + "\nName one to see why it is placed so.\n";
  std::string text;
  for (const Explanation& one : explanations)
    text += (text.empty() ? "" : "\n\n") + explanation_text(index, one);
  return text;
}

/// `what_if` is how the plan differs from the file's, if it does.
std::string explained(const PlannedProgram& planned, const PlanDiff* what_if, const ExplainFlags& flags) {
  const PlanIndex index(planned);
  const AxisRoles roles(index);
  const std::string difference =
      what_if == nullptr ? "" : diff_text(*what_if) + layout_text("layout with the pin", layout_words(roles));
  if (flags.name.empty() && flags.json) return explain_json(roles, nullptr, what_if);
  if (flags.name.empty()) return what_if != nullptr ? difference : overview_text(index, overview_of(roles));

  constexpr int kMaxInFull = 4;
  const std::vector<std::vector<TensorId>> groups = group_alike(index, tensors_matching(index, flags.name));
  const bool is_listed = !flags.json && count(groups) > kMaxInFull;
  ExplainOptions options = flags.options;
  options.max_searched = is_listed ? 0 : count(groups);
  const std::vector<Explanation> explanations = explain(roles, groups, options);
  if (flags.json) return explain_json(roles, &explanations, what_if);
  return difference + (difference.empty() ? "" : "\n") + matches_text(index, explanations, is_listed);
}

std::string explain_plan(ExplainFlags flags) {
  ProgressLine progress("explaining the plan");
  const PricedPlan open = open_priced(flags.plan, flags.options.threads, progress);
  flags.options.is_for_pytorch = open.options.is_for_pytorch;
  if (flags.what_ifs.empty()) return explained(open.planned, nullptr, flags);
  const PlannedProgram pinned = at_place(
      [] { return "--what-if"; }, [&] { return plan_with_pins(open.planned, flags.what_ifs, open.options); });
  const PlanDiff diff = diff_plans(open.planned, pinned);
  return explained(pinned, &diff, flags);
}

}  // namespace

void add_explain_command(CLI::App& app) {
  const auto flags = std::make_shared<ExplainFlags>();
  CLI::App& command =
      *app.add_subcommand("explain", "Says what a plan does, and why an op or a tensor is placed so");
  command.add_option("PLAN", flags->plan, "A plan file; by default plan.json");
  command.add_option("NAME", flags->name,
                     "A tensor, weight, module or operator, or a glob; by default the whole plan");
  add_value(command, "--what-if", "GLOB=PLACEMENT", flags->what_ifs,
            "Plans again with this pin, and shows the difference; may be repeated")
      ->allow_extra_args(false);
  add_value(command, "--runners-up", "N", flags->options.runners_up,
            "How many other choices to price; by default 4")
      ->transform(count_between(1, 63));
  add_threads_flag(command, flags->options.threads, "Threads for planning; the result does not depend on it");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.footer(
      "Examples:\n  dtplan explain plan.json\n  dtplan explain plan.json '*.q_proj.weight'\n"
      "  dtplan explain plan.json --what-if '*.q_proj.weight=R,S(0)'");
  command.callback([flags] { print(explain_plan(*flags)); });
}

}  // namespace dtplan::app
