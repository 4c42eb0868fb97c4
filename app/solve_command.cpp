#include "app/commands.h"

namespace dtplan::app {

void add_solve_command(CLI::App& /*app*/) {}

}  // namespace dtplan::app
