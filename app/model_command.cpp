#include "app/commands.h"

namespace dtplan::app {

void add_model_command(CLI::App& /*app*/) {}

}  // namespace dtplan::app
