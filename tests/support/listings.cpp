#include "tests/support/listings.h"

#include <cstdlib>

#include "planner/base/text.h"
#include "planner/io/documents.h"
#include "planner/step/passes/backward.h"
#include "tests/support/catch.h"
#include "tests/support/fixtures.h"

namespace dtplan::test {

std::string listing(const Graph& graph) {
  constexpr std::array kPhases = {"forward", "backward", "recompute", "update"};
  std::string text;
  for (const Node& node : graph.nodes) {
    std::vector<std::string> reads, writes;
    for_each_read(node, [&](TensorId input) { reads.push_back(graph.tensors[input].name); });
    for (const TensorId output : node.outputs) {
      const Tensor& tensor = graph.tensors[output];
      writes.push_back(
          fmt::format("{}: {}{}", tensor.name, to_string(tensor.type.dtype), to_string(tensor.type.shape)));
    }
    text += fmt::format("{:<9}  {} = {}({})\n", kPhases[static_cast<size_t>(node.phase)], join(writes, ", "),
                        node.operation->name, join(reads, ", "));
  }
  for (const GraphOutput& output : graph.outputs)
    text += fmt::format("output     {} = {}\n", output.name, graph.tensors[output.tensor].name);
  return text;
}

std::string listing(const Program& program) {
  std::string text;
  for (int index = 0; index < count(program.commands); ++index) {
    const Program::Command& command = program.commands[index];
    const std::string line = describe_command(program, index);
    text += fmt::format("{}{}{}\n", line.substr(line.find('(') + 1, line.size() - line.find('(') - 2),
                        command.joins_bucket ? ", in the same bucket" : "", command.is_once ? ", once" : "");
  }
  return text;
}

void check_listing(const std::string& file, const std::string& text) {
  if (std::getenv("DTPLAN_UPDATE_LISTINGS") != nullptr) io::write_text(source_path(file), text);
  CAPTURE(file);
  CHECK(text == io::read_text(source_path(file)));
}

Model mixture(const std::string& before, const std::string& after) {
  std::string text = io::read_text(source_path("tests/planner/step/listings/mixture.json"));
  text.replace(text.find(before), before.size(), after);
  Model model = model_from(text);
  add_backward_pass(model);
  return model;
}

Model three_layers() {
  Model model = io::open_document(source_path("tests/planner/step/listings/layers.json")).model();
  add_backward_pass(model);
  return model;
}

}  // namespace dtplan::test
