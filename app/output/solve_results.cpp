#include "app/output/solve_results.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "planner/io/text/json.h"
#include "planner/io/text/text_table.h"

namespace dtplan::io {
namespace {

using solver::Wide;

std::string gap_text(Wide cost, Wide bound) {
  if (cost == bound) return "0";
  const auto size = std::max(std::abs(static_cast<double>(cost)), std::abs(static_cast<double>(bound)));
  return fmt::format("{:.3g}%", 100 * static_cast<double>(cost - bound) / size);
}

}  // namespace

std::string solution_json(const solver::IntegerSolution& solution) {
  return fmt::format(R"({{"cost": "{}", "lower_bound": "{}", "peak_usage": "{}", "solution": [{}]}})"
                     "\n",
                     solution.cost, solution.lower_bound, solution.peak, fmt::join(solution.choice, ","));
}

std::string solution_text(const solver::IntegerProblem& problem, const solver::IntegerSolution& solution) {
  const bool is_optimal = solution.cost == solution.lower_bound;
  const Rows rows = {
      {"cost", fmt::format("{}", solution.cost),
       solution.cost >= solver::IntegerProblem::kForbidden ? "this includes a forbidden choice" : ""},
      {"lower bound", fmt::format("{}", solution.lower_bound),
       is_optimal ? "the solution is optimal" : "gap " + gap_text(solution.cost, solution.lower_bound)},
      {"peak usage", fmt::format("{}", solution.peak),
       problem.usage_limit ? fmt::format("of {}", *problem.usage_limit) : "with no limit"}};
  return fmt::format("{} nodes, {} edges\n\n{}", problem.nodes.size(), problem.edges.size(),
                     format_table("<><", rows));
}

std::string solve_progress(std::optional<Wide> cost, Wide bound) {
  if (!cost) return fmt::format("nothing fits yet, bound {}", bound);
  return fmt::format("cost {}, bound {}, gap {}", *cost, std::min(*cost, bound),
                     gap_text(*cost, std::min(*cost, bound)));
}

}  // namespace dtplan::io
