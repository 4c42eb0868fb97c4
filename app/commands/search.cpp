#include "app/commands/commands.h"
#include "app/commands/free_comparison.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/flags/recorded_flags.h"
#include "app/output/search_results.h"
#include "planner/io/text/escapes.h"
#include "planner/trainers/layout_search.h"

namespace dtplan::app {
namespace {

struct SearchFlags {
  PlanningFlags planning;
  FreeComparison free;
  MeshSearchOptions search;
  std::string graph, output;
  bool json = false;
};

/// Plans the layout of --settings, and holds the search to its numerics and its libraries.
GivenLayout price_settings(const TrainerLayout& layout, const Model& model, PlanOptions& options) {
  GivenLayout given{layout.mesh()};
  try {
    PlannedProgram planned = make_plan(model, given.mesh, layout.applied_to(options));
    const Plan& plan = planned.plan;
    given.ranked = {plan.mesh,        plan.recipe(),     plan.summary,
                    throughput(plan), plan.memory_limit, plan.strategy};
    given.planned = std::move(planned);
  } catch (const OutOfMemory& error) {
    given.least_bytes = error.least_bytes();
  }
  RecipeOptions& recipes = options.recipes;
  std::tie(recipes.is_mixed, recipes.sums_in_half, recipes.fp8, recipes.expert_imbalance) = std::tie(
      layout.recipe.is_mixed, layout.recipe.sums_in_half, layout.recipe.fp8, layout.recipe.expert_imbalance);
  Framework& framework = options.cluster.framework;
  std::tie(framework.attention, framework.dispatcher, framework.clips_gradients) =
      std::tie(layout.framework.attention, layout.framework.dispatcher, layout.framework.clips_gradients);
  return given;
}

/// The flags that plan a trainer's winner again, where --settings gave some of them.
void forget_settings(const Plan& plan, io::Origin& origin) {
  if (!origin.gives("--settings")) return;
  std::erase_if(origin.options, [](const io::Origin::Option& option) {
    return option.flag == "--settings" || option.flag == "--ignore-setting";
  });
  const DecoderFacts facts(*plan.step);
  const Recipe& recipe = plan.recipe();
  const Framework& framework = plan.cluster.framework;
  const auto add = [&](const char* flag, std::string_view value) {
    if (!origin.gives(flag)) origin.options.push_back({flag, std::string(value)});
  };
  add("--target", framework.name);
  add("--batch", std::to_string(facts.batch));
  add("--seq", std::to_string(facts.length));
  add("--precision", recipe.is_mixed ? "mixed" : "pure");
  add("--fp8", to_string(recipe.fp8));
  add("--attention", kAttentionLibraryNames[static_cast<size_t>(framework.attention)]);
  add("--dispatcher", kDispatcherNames[static_cast<size_t>(framework.dispatcher)]);
  if (recipe.expert_imbalance) add("--expert-imbalance", fmt::format("{}", *recipe.expert_imbalance));
  if (recipe.sums_in_half) origin.options.push_back({"--half-gradients"});
}

std::string rank_meshes(SearchFlags& flags, const CLI::App& command) {
  if (flags.planning.gpus() == 0) throw InputError("--gpus is required");
  claim_outputs(command, {{flags.output, OutputKind::plan}});
  ProgressLine progress("reading the graph");
  io::Document document = flags.planning.open(flags.graph);
  io::Origin origin = traced_to_graph(document, origin_of(command, flags.graph));
  flags.planning.prepare(document.model(), flags.graph);
  PlanOptions options = flags.planning.options(progress);
  MeshSearchOptions search = flags.search;
  search.gpus = flags.planning.gpus();
  const PipelineFlags& pipeline = flags.planning.pipeline();
  if (!pipeline.axis().empty()) search.pipeline_axis = pipeline.forbids_pipeline() ? "" : pipeline.axis();
  std::optional<GivenLayout> given;
  if (const std::optional<TrainerLayout> layout = flags.planning.given_layout(document.model(), options))
    given = price_settings(*layout, document.model(), options);
  const std::optional<Trainer> trainer = flags.planning.trainer();
  MeshRanking ranking = io::in_file(flags.graph, [&] {
    if (!trainer) return search_meshes(std::move(document.model()), options, search);
    return flags.free.search_beside(document.model(), options, search, [&] {
      return search_layouts(document.model(), *trainer, options, search);
    });
  });
  const bool keeps_settings = given && given->planned &&
                              given->planned->plan.summary.step_time <= ranking.best.plan.summary.step_time;
  if (keeps_settings) {
    ranking.best = *given->planned;
    ranking.meshes.insert(ranking.meshes.begin(), *given->ranked);
  }
  flags.planning.trace(ranking.best, flags.json);
  if (!keeps_settings) {
    forget_settings(ranking.best.plan, origin);
    std::erase_if(origin.options, [&](const io::Origin::Option& option) {
      return option.flag == "--mesh" || option.flag == "--gpus" ||
             (option.flag == "--pipeline" && !ranking.best.plan.mesh.has_pipeline());
    });
    origin.options.insert(origin.options.begin(), {"--mesh", to_string(ranking.best.plan.mesh)});
  }
  if (!flags.output.empty()) {
    io::write_text(flags.output, io::plan_text(ranking.best.plan, document.weights,
                                               io::folder_of_output(flags.output), options.threads, origin));
  }
  if (flags.json) return ranking_json(ranking, given, flags.free.json());
  return ranking_text(ranking, given) + flags.free.text(ranking.best.plan) +
         (flags.output.empty() ? "" : fmt::format("\nwrote {}\n", io::printable(flags.output)));
}

}  // namespace

void add_search_command(CLI::App& app) {
  const auto flags = std::make_shared<SearchFlags>();
  CLI::App& command = *app.add_subcommand("search", "Ranks the mesh shapes for a number of GPUs");
  command
      .add_option("GRAPH", flags->graph, "A dtplan graph, a PyTorch export, or a Hugging Face config.json")
      ->required();
  add_value(command, "--axes", "N", flags->search.max_axes,
            "The most axes that a mesh may have; by default 5")
      ->transform(count_between(1, 5));
  command.add_flag("!--no-trade-off", flags->search.traces_memory,
                   "Does not plan the best mesh again in less memory");
  flags->planning.add_to(command);
  flags->free.add_to(command);
  for (const char* name : {"--mesh", "--pin"}) {
    command.get_option(name)->group("")->check([name](const std::string&) {
      return fmt::format("search chooses the mesh, so it takes no {}; use 'dtplan plan'", name);
    });
  }
  add_value(command, "-o,--output", "FILE", flags->output, "Writes the best plan");
  command.add_flag("--json", flags->json, "Prints the ranking as JSON");
  command.footer("Example:\n  dtplan search examples/llama3-8b-train.json.gz --gpus 64 --optimizer adamw");
  command.callback([flags, &command] { print(rank_meshes(*flags, command)); });
}

}  // namespace dtplan::app
