#include "app/output/ops_results.h"

#include "planner/base/arithmetic.h"
#include "planner/io/text/escapes.h"
#include "planner/io/text/json.h"

namespace dtplan::app {

std::string operators_text(const std::vector<OperatorEntry>& operators) {
  std::string text;
  for (const OperatorEntry& entry : operators)
    text += io::printable(entry.name) + (entry.runs_on_cpu ? "\n" : "  (has no body, so it cannot be run)\n");
  return text;
}

std::string operators_json(const std::vector<OperatorEntry>& operators) {
  io::LineWriter out;
  out.add_list("ops", count(operators), 1, [&](int index) {
    return io::Json{{"name", operators[index].name},
                    {"rule", true},
                    {"cpu", operators[index].runs_on_cpu},
                    {"cuda", operators[index].runs_on_gpu}};
  });
  return out.finish() + "\n";
}

std::string proved_json(int strategies) {
  return io::compact({{"ok", true}, {"failures", io::Json::array()}, {"strategies", strategies}}) + "\n";
}

}  // namespace dtplan::app
