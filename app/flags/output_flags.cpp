#include "app/flags/output_flags.h"

#include <unistd.h>

#include <algorithm>

#include "app/flags/recorded_flags.h"
#include "app/output/terminal.h"

namespace dtplan::app {

void claim_outputs(const CLI::App& command, const std::vector<Output>& outputs,
                   std::vector<io::Path> other_inputs) {
  for (const CLI::Option* option : command.get_options()) {
    const auto is_its = [&](const Output& output) { return option->check_name(output.flag); };
    if (std::ranges::any_of(outputs, is_its)) continue;
    for (const std::string& value : option->results()) {
      if (option->get_positional() || names_a_file(*option, value)) other_inputs.emplace_back(value);
    }
  }
  guard_outputs(outputs, other_inputs);
  for (const Output& output : outputs) {
    if (io::output_descriptor(output.path) == STDOUT_FILENO) print_to_stderr();
  }
}

}  // namespace dtplan::app
