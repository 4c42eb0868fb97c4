#include "app/commands/commands.h"
#include "app/flags/flag_values.h"
#include "app/flags/model_flags.h"
#include "app/flags/output_flags.h"
#include "app/output/terminal.h"
#include "planner/base/parallel.h"
#include "planner/base/units.h"
#include "planner/io/documents.h"
#include "planner/io/text/escapes.h"

namespace dtplan::app {
namespace {

struct ModelFlags {
  io::ModelStep step;
  std::string config, output;
  bool json = false;
};

std::string describe(const Graph& graph, const io::ModelStep& step) {
  double parameters = 0;
  int64_t bytes = 0;
  for (const GraphInput& input : graph.inputs) {
    if (input.kind != InputKind::parameter) continue;
    parameters += static_cast<double>(element_count(graph.tensors[input.tensor].type.shape));
    bytes = checked_add(bytes, graph.tensors[input.tensor].type.bytes());
  }
  return fmt::format("{} of {} x {} tokens: {} ops, {:.0f} parameters ({})",
                     step.is_forward ? "a forward pass" : "a training step", step.batch, step.length,
                     graph.nodes.size(), parameters, format_bytes(bytes));
}

/// Builds the graph, writes the file, and returns what to print.
std::string write_graph(const ModelFlags& flags, const CLI::App& command) {
  const io::Path output = flags.output.empty() && !flags.json ? "graph.json" : flags.output;
  claim_outputs(command, {{output, OutputKind::graph}});
  const Model model = io::open_model_config(flags.config, flags.step);
  std::string text = io::graph_text(model, available_threads());
  if (!output.empty()) io::write_text(output, text);
  if (flags.json) return text;
  return fmt::format("{}\nwrote {}\n", describe(model.graph, flags.step), io::printable(output.string()));
}

}  // namespace

void add_model_command(CLI::App& app) {
  const auto flags = std::make_shared<ModelFlags>();
  CLI::App& command = *app.add_subcommand("model", "Writes a decoder's graph from a Hugging Face config");
  command
      .add_option("CONFIG", flags->config,
                  "A config.json, such as a Llama's, Qwen's or DeepSeek's, or its folder")
      ->required();
  add_value(command, "-o,--output", "FILE", flags->output, "Where to write the graph; by default graph.json");
  command.add_flag("--json", flags->json, "Prints the graph, and writes no file unless -o is given");
  add_model_flags(command, flags->step);
  command.add_flag("--train")
      ->description("Returns the loss and the gradients, which is the default")
      ->excludes("--forward");
  command.footer(
      "Example:\n  dtplan model examples/llama3-8b.config.json --batch 64 --seq 8192 -o graph.json");
  command.callback([flags, &command] { print(write_graph(*flags, command)); });
}

}  // namespace dtplan::app
