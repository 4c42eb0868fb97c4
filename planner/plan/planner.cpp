#include "planner/plan/planner.h"

#include <spdlog/spdlog.h>

#include <cmath>
#include <map>

#include "planner/plan/eager.h"
#include "planner/plan/explicit_moves.h"
#include "planner/plan/pytorch_limits.h"
#include "planner/plan/read_back.h"
#include "planner/plan/searches.h"

namespace dtplan {
namespace {

using solver::Solution;
using solver::SolveOptions;

/// No plan does without an unasked collective. Going op by op finds the op that needs one, where the cheapest
/// plan might communicate earlier.
void blame_unasked_move(const Formulation& formulation, const solver::Choice& cheapest, Plan& plan) {
  for (const solver::Choice& choice : {eager_choice(formulation, cheapest), cheapest}) {
    read_back(formulation, choice, plan);
    check_only_explicit_moves(plan, lower(plan));
  }
}

SolveOptions solve_options_for(const PlanOptions& options, std::chrono::steady_clock::time_point start) {
  SolveOptions result;
  if (options.memory_limit) result.memory_limit = static_cast<double>(*options.memory_limit);
  result.effort.threads = options.threads;
  result.effort.stop = options.stop;
  if (options.time_limit_s) {
    // What follows the search takes about as long as what came before it. Half as much again is kept in hand.
    constexpr double kLongest = 1e9;
    const std::chrono::duration<double> limit(std::min(*options.time_limit_s, kLongest));
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    result.effort.deadline =
        start + std::chrono::duration_cast<std::chrono::nanoseconds>(limit - 1.5 * spent);
  }
  if (options.on_progress) {
    result.on_progress = [&options](const Solution& best) {
      options.on_progress(best.fits ? fmt::format("searching: best {}, bound {}",
                                                  format_time(std::llround(best.cost)),
                                                  format_time(std::llround(best.lower_bound)))
                                    : "searching for a plan that fits");
    };
  }
  return result;
}

void warn_of_fallbacks(const Graph& graph, const Schedule& schedule) {
  std::map<std::string, std::vector<int>> nodes_by_op;
  for (int node = 0; node < count(graph.nodes); ++node) {
    const Operation& operation = *graph.nodes[node].operation;
    if (schedule.is_live(node) && operation.is_fallback()) nodes_by_op[operation.name].push_back(node);
  }
  for (const auto& [name, nodes] : nodes_by_op) {
    const Node& first = graph.nodes[nodes[0]];
    spdlog::warn("{} runs replicated ({} node{}, first at '{}'): {}", name, nodes.size(),
                 nodes.size() == 1 ? "" : "s", graph.tensors[first.outputs[0]].name,
                 first.operation->fallback_reason);
  }
}

}  // namespace

PlannedProgram make_plan(Model model, const Mesh& mesh, const PlanOptions& options) {
  const auto report = [&](const std::string& doing) {
    spdlog::debug("{}", doing);
    if (options.on_progress) options.on_progress(doing);
  };
  const auto start = options.start.value_or(std::chrono::steady_clock::now());
  model.mesh = mesh;
  Plan plan{std::move(model), mesh,         options.cluster,    options.memory_limit,
            options.strategy, options.seed, options.is_explicit};
  const Pins pins(plan.model, mesh);
  const CostModel costs(mesh, options.cluster);

  report("deriving strategies");
  SearchSpace space(plan.graph(), pins, costs, options.threads,
                    options.is_for_pytorch ? pytorch_can_split : nullptr);
  plan.is_narrowed = space.is_narrowed();
  warn_of_fallbacks(plan.graph(), space.schedule());
  report("pricing redistributions");
  const Formulation formulation(space, options.is_explicit, options.threads);
  report(fmt::format("searching over {} nodes", formulation.nodes().size()));
  const SolveOptions solve_options = solve_options_for(options, start);
  const auto [solution, shortlists] = search(formulation, options, solve_options);
  if (options.stop != nullptr && *options.stop) spdlog::warn("interrupted; this is the best plan so far");
  if (options.on_problem)
    options.on_problem(formulation.problem(shortlists, options.threads), solve_options.memory_limit);
  if (!solution.fits) {
    const auto least = static_cast<int64_t>(solution.peak);
    throw Rejection(
        "no {}plan fits in {} a rank on {}. The least memory that one needs is {} ({} bytes): "
        "give --memory {}, more GPUs, or a smaller batch",
        options.strategy == "auto" ? "" : options.strategy + " ",
        format_bytes(options.memory_limit.value_or(0)), to_string(mesh), format_bytes(least), least,
        format_bytes_as_flag(least));
  }

  if (plan.is_explicit && solution.cost >= Formulation::kUnaskedCollective)
    blame_unasked_move(formulation, solution.choice, plan);

  report("lowering the plan");
  read_back(formulation, solution.choice, plan);
  Program program = lower(plan);
  if (options.is_for_pytorch) check_pytorch_can_run(plan, program);

  for (size_t index = 0; index < plan.instructions.size(); ++index) {
    plan.instructions[index].time = program.commands[index].time();
    plan.instructions[index].comm_bytes = program.commands[index].comm_bytes(mesh);
  }
  plan.summary = program.summary;
  // The search and the lowering count by separate routes, so each checks the other.
  constexpr double kRounding = 1e-12;
  if (std::abs(static_cast<double>(plan.summary.objective) - solution.cost) > kRounding * solution.cost ||
      static_cast<double>(plan.summary.peak_memory_bytes) > solution.peak * (1 + kRounding)) {
    throw std::logic_error(
        fmt::format("the search priced {} ns and {} bytes, but the plan comes to {} ns and {} bytes",
                    solution.cost, solution.peak, plan.summary.objective, plan.summary.peak_memory_bytes));
  }
  plan.summary.lower_bound =
      std::clamp<Nanoseconds>(std::llround(solution.lower_bound), 0, plan.summary.objective);
  return {std::move(plan), std::move(program)};
}

}  // namespace dtplan
