#include "planner/search/step_planner.h"

#include <spdlog/spdlog.h>

#include <cmath>
#include <map>
#include <utility>

#include "planner/base/parallel.h"
#include "planner/plan/explicit_moves.h"
#include "planner/plan/prefetch.h"
#include "planner/plan/pytorch_limits.h"
#include "planner/plan/timeline.h"
#include "planner/problem/read_back.h"
#include "planner/search/outside_step.h"
#include "planner/search/searches.h"
#include "planner/strategies/eager.h"

namespace dtplan {
namespace {

using solver::Solution;
using solver::SolveOptions;

/// Weights are multiples of this, so that costs add up exactly.
constexpr double kWeightStep = 1.0 / 64;

double rounded_weight(double weight) {
  return std::clamp(std::round(weight / kWeightStep) * kWeightStep, kWeightStep, 1.0);
}

Plan with_options(Plan plan, const PlanOptions& options) {
  plan.model.mesh = plan.mesh;
  plan.memory_limit = options.memory_limit;
  plan.strategy = options.strategy;
  plan.seed = options.seed;
  plan.is_explicit = options.is_explicit;
  return plan;
}

bool is_tight(const Solution& solution, double limit) {
  constexpr double kNearlyFull = 0.95;
  return solution.prices.total() > 0 || solution.peak > kNearlyFull * limit;
}

/// No plan does without an unasked collective. Going op by op finds the op that needs one, where the cheapest
/// plan might communicate earlier.
void blame_unasked_move(const Formulation& formulation, const solver::Choice& cheapest, Plan& plan) {
  for (const solver::Choice& choice : {eager_choice(formulation, cheapest), cheapest}) {
    read_back(formulation, choice, plan);
    check_only_explicit_moves(plan, lower(plan));
  }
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

StepPlanner::StepPlanner(Plan blank, const PlanOptions& options)
    : plan_(with_options(std::move(blank), options)),
      options_(options),
      pins_(plan_.model, plan_.mesh),
      costs_(plan_.mesh, plan_.cluster),
      space_(plan_.graph(), pins_, costs_, options.threads,
             options.is_for_pytorch ? pytorch_can_split : nullptr),
      formulation_(space_, options.is_explicit, options.threads) {
  plan_.is_narrowed = space_.is_narrowed();
  for (const int input : state_outside_step(plan_.graph(), options)) formulation_.reserve_like(input);
  HashMap<int, Nanoseconds> fastest;
  for (const Schedule::Stage& stage : space_.schedule().stages()) {
    if (stage.node == kNone) continue;
    least_compute_ += formulation_.runs(stage.node) *
                      memoized(fastest, space_.strategies_id(stage.node),
                               [&] { return std::ranges::min(space_.strategies(stage.node).times); });
  }
  plan_.background_weight = background_weight();
  formulation_.set_background_weight(plan_.background_weight);
}

/// It depends on the problem alone, so that every strategy's objective is on one scale. A move that is hidden
/// costs only the compute that it slows, and those that find no compute to hide behind cost all their time.
double StepPlanner::background_weight() const {
  constexpr double kPassesOverWeights = 1.5;  // Two gathers and a reduction, against an all-reduce.
  const Graph& graph = plan_.graph();
  int64_t bytes = 0;
  for (const GraphInput& input : graph.inputs) {
    if (input.kind == InputKind::parameter)
      bytes = checked_add(bytes, graph.tensors[input.tensor].type.bytes());
  }
  if (plan_.is_explicit || plan_.mesh.rank_count() == 1) return 1;
  const Move reduction{MoveKind::all_reduce, axis_bit(plan_.mesh.axis_count()) - 1};
  const double traffic = kPassesOverWeights * static_cast<double>(costs_.move_time(reduction, bytes, bytes));
  const double room = kHidingShare * static_cast<double>(least_compute_) / graph.microbatches;
  return rounded_weight(1 - (1 - plan_.cluster.gpu.overlap_slowdown) * std::min(1.0, room / traffic));
}

ShortlistSolution StepPlanner::solve(const Shortlists* allowed, const SolveOptions& options) const {
  if (allowed == nullptr) return solve_freely(formulation_, options);
  return {solve_within(formulation_, *allowed, options), *allowed};
}

StepPlanner::Candidate StepPlanner::realise(const Solution& solution) {
  if (plan_.is_explicit && solution.cost >= Formulation::kUnaskedCollective)
    blame_unasked_move(formulation_, solution.choice, plan_);
  read_back(formulation_, solution.choice, plan_);
  if (options_.memory_limit)
    plan_.memory_limit = *options_.memory_limit - state_bytes_outside_step(plan_, options_);
  Program program = lower(plan_);
  // The search and the lowering count by separate routes, so each checks the other.
  constexpr double kRounding = 1e-12;
  const Summary& summary = program.summary;
  if (std::abs(static_cast<double>(summary.objective) - solution.cost) > 1 + kRounding * solution.cost ||
      static_cast<double>(summary.peak_memory_bytes) > solution.peak * (1 + kRounding)) {
    throw std::logic_error(
        fmt::format("the search priced {} ns and {} bytes, but the plan comes to {} ns and {} bytes",
                    solution.cost, solution.peak, summary.objective, summary.peak_memory_bytes));
  }
  if (!plan_.is_explicit && plan_.strategy != "eager") overlap_communication(plan_, costs_, program);
  spdlog::debug("objective {}, step {}, compute {}, communication {}, peak {}",
                format_time(summary.objective), format_time(summary.step_time), format_time(summary.compute),
                format_time(summary.comm), format_bytes(summary.peak_memory_bytes));
  return {std::move(plan_.inputs), std::move(plan_.outputs), std::move(plan_.instructions),
          std::move(program), plan_.memory_limit};
}

/// The solver fills memory to the limit. Where that leaves collectives exposed, this solves again with room
/// for them to be prefetched into.
StepPlanner::Candidate StepPlanner::with_room(Candidate best, const Solution& first,
                                              const Shortlists* allowed, SolveOptions options) {
  constexpr double kMisjudged = 1.03, kWorthwhile = 0.99, kShareOfLimit = 0.94;
  if (static_cast<double>(best.time()) < kMisjudged * first.cost ||
      first.peak <= kShareOfLimit * options.memory_limit || options.effort.is_out_of_time())
    return best;
  options.on_progress = nullptr;
  options.cutoff = solver::kUnlimited;
  options.memory_limit *= kShareOfLimit;
  const Solution solution = solve(allowed, options).solution;
  if (!solution.fits) return best;
  Candidate other = realise(solution);
  return static_cast<double>(other.time()) < kWorthwhile * static_cast<double>(best.time()) ? std::move(other)
                                                                                            : std::move(best);
}

/// The free search is not exact, and does not see the simulation, so the hand-written layouts get their
/// chance to beat it. Each stops as soon as its bound shows that it cannot.
void StepPlanner::try_layouts(SolveOptions options) {
  const double bound = found_.solution.lower_bound;
  if (best_) {
    // A step takes about as long as its objective would be if every background move were hidden.
    constexpr double kMargin = 1.002, kSensibleGap = 0.05;
    const double overcounted = plan_.background_weight - rounded_weight(plan_.cluster.gpu.overlap_slowdown);
    options.cutoff = kMargin * std::max(static_cast<double>(best_->time()), found_.solution.cost) +
                     std::max(0.0, overcounted) * static_cast<double>(summary().comm);
    // The more of a step is communication, the less the objective says of it.
    const auto exposed = static_cast<double>(summary().exposed_comm());
    options.cutoff += 2 * exposed * exposed / std::max(1.0, static_cast<double>(best_->time()));
    // A search that was cut short may have no sensible plan yet.
    if (bound >= options.cutoff ||
        (options.effort.is_out_of_time() && found_.solution.cost < (1 + kSensibleGap) * bound))
      return;
  }
  const bool is_late = options.effort.is_out_of_time();
  std::vector<Shortlists> layouts =
      states_of_layouts(formulation_, best_ || is_late ? options.memory_limit : solver::kUnlimited);
  // The last ones shard the most, and so are the likeliest to fit.
  constexpr int kWhenLate = 2;
  if (is_late && count(layouts) > kWhenLate) layouts.erase(layouts.begin(), layouts.end() - kWhenLate);
  std::vector<Solution> solutions(layouts.size());
  SolveOptions serial = options;
  serial.effort.threads = 1;
  serial.on_progress = nullptr;
  parallel_for(count(layouts), options.effort.threads,
               [&](int index) { solutions[index] = solve_within(formulation_, layouts[index], serial); });
  for (int index = 0; index < count(layouts); ++index) {
    Solution& solution = solutions[index];
    if (solution.fits && solution.cost < options.cutoff) {
      Candidate rival = with_room(realise(solution), solution, &layouts[index], options);
      rivals_.push_back(rival.program.summary);
      const auto rank = [](const Candidate& one) {
        return std::pair(one.time(), one.program.summary.objective);
      };
      if (best_ && rank(rival) >= rank(*best_)) continue;
      best_ = std::move(rival);
    } else if (best_ || !is_better(solution, found_.solution)) {
      continue;
    }
    solution.lower_bound = bound;
    found_.solution = std::move(solution);
    if (!found_.shortlists.empty()) found_.shortlists = layouts[index];
  }
}

void StepPlanner::search(const SolveOptions& options) {
  if (!is_free()) allowed_ = states_for(formulation_, plan_.strategy, plan_.seed);
  if (is_searched()) {
    found_ = solve(is_free() ? nullptr : &allowed_, options);
  } else {
    solver::Choice choice;
    for (const std::vector<int>& states : allowed_) choice.push_back(states[0]);
    const Appraisal own = appraise(formulation_, choice, options.effort.threads);
    found_ = {{choice, own.cost, own.peak, own.cost, own.peak <= options.memory_limit}, allowed_};
  }
  if (!found_.solution.fits) return;
  is_short_of_memory_ = is_searched() && is_tight(found_.solution, options.memory_limit);
  best_ = realise(found_.solution);
}

/// The first search is kept short, since most recipes and meshes lose. The winner's gap is worth more work.
void StepPlanner::narrow_gap(SolveOptions options) {
  constexpr double kWideGap = 0.01;
  constexpr solver::Goal kGoal{0.0075, 1e9};
  Solution& found = found_.solution;
  if (found.cost <= (1 + kWideGap) * found.lower_bound || options.effort.is_out_of_time()) return;
  options.goal = kGoal;
  Solution again = solve_within(formulation_, {}, options);
  again.lower_bound = found.lower_bound = std::max(found.lower_bound, again.lower_bound);
  if (!is_better(again, found)) return;
  Candidate better = realise(again);
  if (better.time() > best_->time()) return;
  best_ = std::move(better);
  found = std::move(again);
}

void StepPlanner::refine(const SolveOptions& options) {
  if (best_ && is_free() && found_.shortlists.empty()) narrow_gap(options);
  if (best_ && is_searched())
    best_ = with_room(std::move(*best_), found_.solution, is_free() ? nullptr : &allowed_, options);
  if (is_free()) try_layouts(options);
}

void StepPlanner::reject() const {
  throw Rejection(
      "no {}plan fits in {} a rank on {}. The least memory that one needs is {} ({} bytes): "
      "give --memory {}, more GPUs, or a smaller batch",
      is_free() ? "" : plan_.strategy + " ", format_bytes(options_.memory_limit.value_or(0)),
      to_string(plan_.mesh), format_bytes(least_memory()), least_memory(),
      format_bytes_as_flag(least_memory()));
}

PlannedProgram StepPlanner::finish(const SolveOptions& options) {
  warn_of_fallbacks(plan_.graph(), space_.schedule());
  if (options_.time_limit_s && best_) {
    const double before = found_.solution.cost;
    improve_until_deadline(formulation_, is_free(), options, found_);
    if (found_.solution.cost < before) {
      if (Candidate better = realise(found_.solution); better.time() <= best_->time())
        best_ = std::move(better);
    }
  }
  if (options_.on_problem)
    options_.on_problem(formulation_.problem(found_.shortlists, options_.threads), options.memory_limit);
  return take_best();
}

PlannedProgram StepPlanner::adopt(Solution solution) {
  found_.solution = std::move(solution);
  if (found_.solution.fits) best_ = realise(found_.solution);
  return take_best();
}

PlannedProgram StepPlanner::take_best() {
  if (!best_) reject();
  Program& program = best_->program;
  plan_.memory_limit = best_->memory_limit;
  plan_.inputs = std::move(best_->inputs);
  plan_.outputs = std::move(best_->outputs);
  plan_.instructions = std::move(best_->instructions);
  if (options_.is_for_pytorch) check_pytorch_can_run(plan_, program);
  for (size_t index = 0; index < plan_.instructions.size(); ++index) {
    plan_.instructions[index].time = program.commands[index].time();
    plan_.instructions[index].comm_bytes = program.commands[index].comm_bytes(plan_.mesh);
  }
  plan_.summary = program.summary;
  plan_.summary.lower_bound =
      std::clamp<Nanoseconds>(std::llround(found_.solution.lower_bound), 0, plan_.summary.objective);
  return {std::move(plan_), std::move(program)};
}

}  // namespace dtplan
