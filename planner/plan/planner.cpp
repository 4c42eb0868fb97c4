#include "planner/plan/planner.h"

#include <spdlog/spdlog.h>

#include <cmath>
#include <map>

#include "planner/base/parallel.h"
#include "planner/lazy/shortlist_search.h"
#include "planner/plan/eager.h"
#include "planner/plan/explicit_moves.h"
#include "planner/plan/layouts.h"
#include "planner/plan/read_back.h"
#include "planner/plan/solving.h"

namespace dtplan {
namespace {

using solver::Solution;
using solver::SolveOptions;

using lazy::ShortlistSolution;

/// A choice that was made with no search, and so is its own bound.
ShortlistSolution priced(const Formulation& formulation, const solver::Choice& choice,
                         const SolveOptions& options) {
  const Appraisal own = appraise(formulation, choice, options.effort.threads);
  return {{choice, own.cost, own.peak, own.cost, own.peak <= options.memory_limit}, only(choice)};
}

/// Solving on full tables takes time as the cube of a node's states.
bool can_afford_tables(const Formulation& formulation) {
  constexpr int kFewStates = 100;
  constexpr double kLittleWork = 2e8;
  int most = 0;
  double work = 0;
  for (const Formulation::ChoiceNode& node : formulation.nodes()) {
    most = std::max(most, node.states);
    work += std::pow(node.states, 3);
  }
  return most <= kFewStates || work <= kLittleWork;
}

/// No plan does without an unasked collective. Going op by op finds the op that needs one, where the cheapest
/// plan might communicate earlier.
void blame_unasked_move(const Formulation& formulation, const solver::Choice& cheapest, Plan& plan) {
  for (const solver::Choice& choice : {eager_choice(formulation, cheapest), cheapest}) {
    read_back(formulation, choice, plan);
    check_only_explicit_moves(plan, lower(plan));
  }
}

/// The free search is not exact, so the hand-written layouts get their chance to beat it.
/// Each stops as soon as its bound shows that it cannot.
ShortlistSolution solve_freely(const Formulation& formulation, SolveOptions options) {
  ShortlistSolution found = can_afford_tables(formulation)
                                ? ShortlistSolution{solve_within(formulation, {}, options), {}}
                                : lazy::search_by_shortlists(formulation, options);
  Solution& best = found.solution;
  // A search that was cut short may have no sensible plan yet.
  constexpr double kSensibleGap = 0.05;
  const double slack = options.effort.is_out_of_time() ? kSensibleGap * best.cost : 1;
  if (best.fits && best.cost - best.lower_bound < slack) return found;

  const WeightRoles roles(formulation.space());
  std::vector<Layout> layouts;
  std::vector<ShortlistSolution> rivals;
  for (const std::string& name : layout_names()) {
    const Layout layout = layout_named(name, formulation.space().mesh());
    if (std::ranges::count(layouts, layout) > 0) continue;
    layouts.push_back(layout);
    rivals.push_back({{}, allowed_states(formulation, roles, layout)});
  }
  const int threads = std::exchange(options.effort.threads, 1);
  options.on_progress = nullptr;
  if (best.fits) options.cutoff = best.cost;
  parallel_for(count(rivals), threads, [&](int index) {
    rivals[index].solution = solve_within(formulation, rivals[index].shortlists, options);
  });
  for (ShortlistSolution& rival : rivals) {
    if (!is_better(rival.solution, best)) continue;
    rival.solution.lower_bound = best.lower_bound;
    best = std::move(rival.solution);
    if (!found.shortlists.empty()) found.shortlists = std::move(rival.shortlists);
  }
  return found;
}

ShortlistSolution solve_for(const Formulation& formulation, const PlanOptions& options,
                            const SolveOptions& solve_options) {
  if (options.strategy == "auto") return solve_freely(formulation, solve_options);
  if (options.strategy == "eager") return priced(formulation, eager_choice(formulation), solve_options);
  if (options.strategy == "random")
    return priced(formulation, random_choice(formulation, options.seed), solve_options);
  const Mesh& mesh = formulation.space().mesh();
  const Layout layout = layout_named(options.strategy, mesh);
  if (mesh.axis_count() == 1 && (options.strategy == "hsdp" || options.strategy == "fsdp+tp")) {
    spdlog::warn("{} needs two mesh axes; on {} it is plain {}", options.strategy, to_string(mesh),
                 layout.tensor_axis == kNone ? "fsdp" : "tp");
  }
  if (std::ranges::count(formulation.space().graph().inputs, InputKind::parameter, &GraphInput::kind) == 0) {
    spdlog::warn(R"(no input has "kind": "parameter", so {} treats them all as batches)", options.strategy);
  }
  const Shortlists allowed = allowed_states(formulation, WeightRoles(formulation.space()), layout);
  return {solve_within(formulation, allowed, solve_options), allowed};
}

SolveOptions solve_options_for(const PlanOptions& options, std::chrono::steady_clock::time_point start) {
  SolveOptions result;
  if (options.memory_limit) result.memory_limit = static_cast<double>(*options.memory_limit);
  result.effort.threads = options.threads;
  result.effort.stop = options.stop;
  if (options.time_limit_s) {
    // What follows the search takes about as long as what came before it, so that much is kept in hand.
    constexpr double kLongest = 1e9;
    const std::chrono::duration<double> limit(std::min(*options.time_limit_s, kLongest));
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    result.effort.deadline = start + std::chrono::duration_cast<std::chrono::nanoseconds>(limit - spent);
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
  SearchSpace space(plan.graph(), pins, costs, options.threads);
  plan.is_narrowed = space.is_narrowed();
  warn_of_fallbacks(plan.graph(), space.schedule());
  report("pricing redistributions");
  const Formulation formulation(space, options.is_explicit, options.threads);
  report(fmt::format("searching over {} nodes", formulation.nodes().size()));
  const SolveOptions solve_options = solve_options_for(options, start);
  const auto [solution, shortlists] = solve_for(formulation, options, solve_options);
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
