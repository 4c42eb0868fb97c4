#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/flags/output_flags.h"
#include "app/flags/recorded_flags.h"
#include "app/output/search_results.h"
#include "planner/base/limits.h"
#include "planner/io/text/escapes.h"

namespace dtplan::app {
namespace {

struct SearchFlags {
  PlanningFlags planning;
  MeshSearchOptions search;
  std::string graph, output;
  bool json = false;
};

std::string rank_meshes(const SearchFlags& flags, const CLI::App& command) {
  claim_outputs(command, {{flags.output, OutputKind::plan}});
  ProgressLine progress("reading the graph");
  io::Document document = flags.planning.open(flags.graph);
  io::Origin origin = traced_to_graph(document, origin_of(command, flags.graph));
  flags.planning.prepare(document.model(), flags.graph);
  const PlanOptions options = flags.planning.options(progress);
  MeshSearchOptions search = flags.search;
  const PipelineFlags& pipeline = flags.planning.pipeline();
  if (!pipeline.axis().empty()) search.pipeline_axis = pipeline.forbids_pipeline() ? "" : pipeline.axis();
  const MeshRanking ranking =
      io::in_file(flags.graph, [&] { return search_meshes(std::move(document.model()), options, search); });
  flags.planning.trace(ranking.best, flags.json);
  if (!flags.output.empty()) {
    std::erase_if(origin.options, [&](const io::Origin::Option& option) {
      return option.flag == "--mesh" ||
             (option.flag == "--pipeline" && !ranking.best.plan.mesh.has_pipeline());
    });
    origin.options.insert(origin.options.begin(), {"--mesh", to_string(ranking.best.plan.mesh)});
    io::write_text(flags.output, io::plan_text(ranking.best.plan, document.weights,
                                               io::folder_of_output(flags.output), options.threads, origin));
  }
  if (flags.json) return ranking_json(ranking);
  return ranking_text(ranking) +
         (flags.output.empty() ? "" : fmt::format("\nwrote {}\n", io::printable(flags.output)));
}

}  // namespace

void add_search_command(CLI::App& app) {
  const auto flags = std::make_shared<SearchFlags>();
  CLI::App& command = *app.add_subcommand("search", "Ranks the mesh shapes for a number of GPUs");
  command
      .add_option("GRAPH", flags->graph, "A dtplan graph, a PyTorch export, or a Hugging Face config.json")
      ->required();
  add_value(command, "--gpus", "N", flags->search.gpus, "How many GPUs there are")
      ->required()
      ->transform(count_between(1, limits::kRanks));
  add_value(command, "--axes", "N", flags->search.max_axes,
            "The most axes that a mesh may have; by default 5")
      ->transform(count_between(1, 5));
  command.add_flag("!--no-trade-off", flags->search.traces_memory,
                   "Does not plan the best mesh again in less memory");
  flags->planning.add_to(command);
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
