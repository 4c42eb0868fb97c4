#include "app/commands.h"

namespace dtplan::app {

void add_bench_command(CLI::App& /*app*/) {}

}  // namespace dtplan::app
