#include "app/output/trace_text.h"

#include "planner/base/text.h"
#include "planner/io/text/text_table.h"

namespace dtplan::io {

std::string trace_text(const Program& program) {
  const auto shown = [&](const std::vector<int>& values) {
    std::vector<std::string> parts;
    for (const int value : values) {
      if (value == kNone) continue;
      const auto& [id, placement] = program.values[value];
      const Tensor& tensor = program.graph().tensors[id];
      parts.push_back(fmt::format("{} {} {}", tensor.name, to_string(program.text(id, placement)),
                                  to_string(local_shape(tensor.type.shape, placement, program.mesh))));
    }
    return join(parts, ", ");
  };
  std::string text;
  for (size_t index = 0; index < program.commands.size(); ++index) {
    const Program::Command& command = program.commands[index];
    std::string line = "output " + shown(command.reads);
    if (const auto* step = program.commands[index].as<Instruction::Redistribution>()) {
      line = fmt::format("    {}: {} -> {}", to_string(step->move, program.mesh), shown(command.reads),
                         shown(command.writes));
    } else if (const auto* op = program.commands[index].as<Instruction::Op>()) {
      line = fmt::format("{}({}) -> {}", program.graph().nodes[op->node].operation->name,
                         shown(command.reads), shown(command.writes));
      for (const Program::Collective& inside : command.collectives)
        line += ", with " + to_string(inside.move, program.mesh);
    }
    text += printable(line) + (command.time() > 0 ? "  " + format_time(command.time()) : "") + "\n";
  }
  return text;
}

}  // namespace dtplan::io
