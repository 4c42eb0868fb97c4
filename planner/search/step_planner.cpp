#include "planner/search/step_planner.h"

#include <cmath>
#include <map>
#include <utility>

#include "planner/base/log.h"
#include "planner/base/parallel.h"
#include "planner/plan/overlap/overlap.h"
#include "planner/plan/pytorch_limits.h"
#include "planner/plan/timeline.h"
#include "planner/plan/verify.h"
#include "planner/problem/like_layers.h"
#include "planner/problem/solving.h"
#include "planner/search/memory_limit.h"
#include "planner/search/presets/eager.h"
#include "planner/search/searches.h"

namespace dtplan {
namespace {

using solver::Solution;
using solver::SolveOptions;

/// Weights are multiples of this, so that costs add up exactly.
constexpr double kWeightStep = 1.0 / 64;

double rounded_weight(double weight) {
  return std::clamp(std::round(weight / kWeightStep) * kWeightStep, kWeightStep, 1.0);
}

bool is_tight(const Solution& solution, double limit) {
  // Memory comes in whole tensors, so a limit can bind though the peak stops somewhat short of it.
  constexpr double kNearlyFull = 0.95;
  return solution.multipliers.total() > 0 || solution.peak > kNearlyFull * limit;
}

/// Throws a Rejection for an explicit graph that no plan can run without an unasked collective. The eager
/// choice goes first, since it names the op that needs one, where the cheapest plan might communicate
/// earlier.
void blame_unasked_move(const Formulation& formulation, const solver::Choice& cheapest,
                        const ShardedStep& setting) {
  for (const solver::Choice& choice : {eager_choice(formulation, cheapest), cheapest})
    check_only_explicit_moves(lower(read_back(formulation, choice, setting)));
}

void warn_of_fallbacks(const Graph& graph, const OpOrder& op_order) {
  std::map<std::string, std::vector<int>> nodes_by_op;
  for (int node = 0; node < count(graph.nodes); ++node) {
    const Operation& operation = *graph.nodes[node].operation;
    if (op_order.is_live(node) && operation.is_fallback()) nodes_by_op[operation.name].push_back(node);
  }
  for (const auto& [name, nodes] : nodes_by_op) {
    const Node& first = graph.nodes[nodes[0]];
    logging::warn("{} runs replicated ({} node{}, first at '{}'): {}", name, nodes.size(),
                  nodes.size() == 1 ? "" : "s", graph.tensors[first.outputs[0]].name,
                  first.operation->fallback_reason);
  }
}

}  // namespace

StepPlanner::StepPlanner(StepPtr step, const Mesh& mesh, const PlanOptions& options, AxisGroups groups)
    : setting_{std::move(step), mesh, options.cluster},
      options_(options),
      pins_(setting_.model(), setting_.mesh),
      costs_(setting_.mesh, setting_.cluster),
      space_(*setting_.step, pins_, costs_, options.threads,
             options.is_for_pytorch ? pytorch_can_split : nullptr, std::move(groups)),
      formulation_(space_, options.is_explicit, options.threads) {
  setting_.outside_state = outside_state(setting_.graph(), mesh, options);
  if (setting_.outside_state) formulation_.reserve(*setting_.outside_state);
  HashMap<int, Nanoseconds> fastest;
  for (const OpOrder::Job& job : space_.op_order().jobs()) {
    if (job.node == kNone) continue;
    least_compute_ += formulation_.runs(job.node) * memoized(fastest, space_.strategies_id(job.node), [&] {
                        return std::ranges::min(space_.strategies(job.node).times);
                      });
  }
  setting_.background_weight = background_weight();
  formulation_.set_background_weight(setting_.background_weight);
}

/// A hidden reshard costs only the compute that it slows, and one with no compute to hide behind costs all
/// its time. So
///
///     weight = 1 - (1 - slowdown) * min(1, hiding compute / the weights' traffic)
///
/// It depends on the problem alone, so that every strategy's objective is on one scale.
double StepPlanner::background_weight() const {
  constexpr double kPassesOverWeights = 1.5;  // Two gathers and a reduction, against an all-reduce.
  const Graph& graph = setting_.graph();
  int64_t bytes = 0;
  for (const GraphInput& input : graph.inputs) {
    if (input.kind == InputKind::parameter)
      bytes = checked_add(bytes, graph.tensors[input.tensor].type.bytes());
  }
  if (options_.is_explicit || setting_.mesh.rank_count() == 1) return 1;
  const Move reduction{MoveKind::all_reduce, axis_bit(setting_.mesh.axis_count()) - 1};
  const double traffic = kPassesOverWeights * static_cast<double>(costs_.move_time(reduction, bytes, bytes));
  const double room = kHidingShare * static_cast<double>(least_compute_) / graph.microbatches;
  return rounded_weight(1 - (1 - setting_.cluster.gpu.overlap_slowdown) * std::min(1.0, room / traffic));
}

double StepPlanner::busy_time(const Summary& summary) const {
  return static_cast<double>(summary.step_time - summary.mean_bubble) * setting_.mesh.pipeline_size();
}

ShortlistSolution StepPlanner::solve(const Shortlists* allowed, const SolveOptions& options) {
  ShortlistSolution found = allowed == nullptr
                                ? solve_freely(formulation_, options)
                                : ShortlistSolution{solve_within(formulation_, *allowed, options), *allowed};
  note_peak(found.solution);
  return found;
}

void StepPlanner::note_peak(const Solution& solution) {
  if (setting_.mesh.has_pipeline()) {
    // Only a lowered plan's memory is exact. A choice that fits is lowered in any case.
    if (!solution.fits && !solution.choice.empty() && solution.peak < static_cast<double>(least_memory_))
      offer(realise(solution));
    return;
  }
  if (solution.peak < static_cast<double>(least_memory_)) least_memory_ = static_cast<int64_t>(solution.peak);
}

StepPlanner::Candidate StepPlanner::realise(const Solution& solution) {
  if (options_.is_explicit && solution.cost >= Formulation::kUnaskedCollective)
    blame_unasked_move(formulation_, solution.choice, setting_);
  Program program = lower(read_back(formulation_, solution.choice, setting_));
  // The search and the lowering count by separate routes, so each checks the other. The search does not
  // follow a schedule task by task, so its figure for a pipeline's memory may be off either way.
  constexpr double kRounding = 1e-12;
  const Summary& summary = program.summary;
  if (std::abs(static_cast<double>(summary.objective) - solution.cost) > 1 + kRounding * solution.cost ||
      (!setting_.mesh.has_pipeline() &&
       static_cast<double>(summary.peak_memory_bytes) > solution.peak * (1 + kRounding))) {
    throw std::logic_error(
        fmt::format("the search priced {} ns and {} bytes, but the plan comes to {} ns and {} bytes",
                    solution.cost, solution.peak, summary.objective, summary.peak_memory_bytes));
  }
  if (setting_.mesh.has_pipeline()) least_memory_ = std::min(least_memory_, summary.tensor_bytes());
  const std::optional<int64_t> limit = tensor_limit(options_, summary.overhead(Overhead::nccl));
  // A plan that does not fit is only a guide to others, and shows what they might do with room to prefetch.
  const bool is_over = limit && summary.tensor_bytes() > *limit;
  if (!options_.is_explicit && options_.strategy != "eager")
    program = overlap_communication(std::move(program), costs_, is_over ? std::nullopt : limit);
  logging::debug("objective {}, step {}, compute {}, communication {}, tensors {}, NCCL {}",
                 format_time(summary.objective), format_time(summary.step_time), format_time(summary.compute),
                 format_time(summary.comm), format_bytes(summary.tensor_bytes()),
                 format_bytes(summary.overhead(Overhead::nccl)));
  if (leaders_.empty()) leaders_ = like_layers(formulation_, allowed_);
  return {solution, std::move(program), limit, likeness_of(solution.choice, leaders_, formulation_)};
}

void StepPlanner::offer(Candidate candidate) {
  if (!candidate.fits()) return;
  ties_.push_back(std::move(candidate));
  const Candidate& quickest = *std::ranges::min_element(ties_, {}, &Candidate::time);
  const double slowest =
      std::max(static_cast<double>(quickest.time()),
               (1 + kStepTie) * static_cast<double>(std::min(quickest.time(), rival_step_)));
  const double per_byte = value_of_memory(quickest.program.summary);
  std::erase_if(ties_, [&](const Candidate& one) { return static_cast<double>(one.time()) > slowest; });
  std::ranges::stable_sort(ties_, {}, [&](const Candidate& one) {
    const Summary& summary = one.program.summary;
    return std::tuple(
        one.likeness,
        static_cast<double>(one.time()) + per_byte * static_cast<double>(summary.device_memory_bytes()),
        summary.objective);
  });
}

/// A plan may open more communicators than its search left room for. This solves again with room for them,
/// until the two agree.
std::optional<StepPlanner::Candidate> StepPlanner::made_to_fit(Candidate candidate, const Shortlists& lists,
                                                               SolveOptions options) {
  options.on_progress = nullptr;
  options.cutoff = solver::kUnlimited;
  while (!candidate.fits()) {
    options.memory_limit = std::min(as_limit(candidate.memory_limit), candidate.solution.peak - 1);
    if (setting_.mesh.has_pipeline()) {
      const int64_t excess = candidate.program.summary.tensor_bytes() - candidate.memory_limit.value_or(0);
      options.memory_limit = std::max(0.0, candidate.solution.peak - static_cast<double>(excess));
    }
    const Solution solution = solve(&lists, options).solution;
    if (!solution.fits) return std::nullopt;
    candidate = realise(solution);
  }
  return candidate;
}

/// Offers the candidate, or if it does not fit, a plan near it that does. Breaking ties goes first: it closes
/// the communicators that are hardly used, and is quicker than solving again.
void StepPlanner::make_fit(Candidate candidate, const SolveOptions& options) {
  if (candidate.fits()) {
    offer(std::move(candidate));
    return;
  }
  is_short_of_memory_ = true;
  if (!is_searched() || break_ties_near(candidate, std::min(rival_step_, candidate.time()), options.effort))
    return;
  if (std::optional<Candidate> smaller = made_to_fit(std::move(candidate), found_.shortlists, options))
    offer(std::move(*smaller));
}

/// Returns whether it found a plan that ties with `fastest`. The centre need not fit.
bool StepPlanner::break_ties_near(const Candidate& centre, Nanoseconds fastest,
                                  const solver::Effort& effort) {
  // A leaner plan has more gathers, and the simulation hides a little less of them than the objective does.
  constexpr double kShareOfAllowance = 0.75;
  const auto time = static_cast<double>(centre.time());
  const double allowance = (1 + kStepTie) * static_cast<double>(fastest) - time;
  const double ranks = setting_.mesh.pipeline_size();  // The objective is a sum over them.
  TradeOff near(
      formulation_, options_, centre.solution, centre.program,
      is_free() ? states_near(formulation_, found_.shortlists, centre.solution.choice, leaders_) : allowed_,
      leaders_, effort);
  for (const Likeness likeness : {Likeness::in_all, Likeness::in_storage, Likeness::none}) {
    const auto [points, budget] = near.frontier(likeness, kShareOfAllowance * allowance * ranks);
    // A centre that does not fit was simulated with more room to prefetch than any real plan has.
    const double slowest =
        centre.fits() ? time + allowance : (1 + kStepTie) * time + (budget - centre.solution.cost) / ranks;
    // The objective and the simulation differ, so a choice just over the budget may tie, and one within it
    // may not. After a miss, only cheaper ones are tried.
    double most = !fits() && (likeness == Likeness::none || ranks > 1) ? solver::kUnlimited
                                                                       : (1 + kStepTie / 2) * budget;
    for (const auto& [solution, nccl] : points) {
      if (solution.cost > most) continue;
      if (centre.fits() && solution.choice == centre.solution.choice) return true;
      Candidate candidate = realise(solution);
      const double excess = static_cast<double>(candidate.time()) - slowest;
      const bool ties = candidate.is_settled = excess <= 0 && candidate.fits();
      offer(std::move(candidate));
      // In a pipeline, layers that choose differently leave one rank full, and others with room.
      if (ties || (ranks > 1 && !centre.fits() && fits())) return true;
      most = solution.cost - std::max(1.0, ranks * excess / 2);
    }
    if ((centre.fits() && centre.likeness <= likeness) || effort.is_out_of_time()) break;
  }
  return false;
}

void StepPlanner::break_ties(const solver::Effort& effort) {
  if (!fits() || !is_searched() || ties_.front().is_settled || effort.is_out_of_time()) return;
  // A copy, since offers move the others about.
  const Candidate centre = *std::ranges::min_element(ties_, {}, &Candidate::time);
  const Summary& summary = centre.program.summary;
  const bool is_tiny = value_of_memory(summary) * static_cast<double>(summary.tensor_bytes()) <
                       kStepTie * static_cast<double>(summary.step_time);
  if (!is_tiny || centre.likeness != Likeness::in_all)
    break_ties_near(centre, std::min(rival_step_, centre.time()), effort);
  ties_.front().is_settled = true;
}

/// The solver fills memory to the limit. Where that leaves collectives exposed, this solves again with room
/// for them to be prefetched into.
void StepPlanner::add_headroom(const Candidate& tight, const Shortlists* allowed, SolveOptions options) {
  // A step this much over its objective has exposed collectives that the objective took to be hidden. The
  // headroom is a compromise: more lets more be prefetched, but forces a leaner and slower choice.
  constexpr double kMisjudged = 1.03, kShareOfLimit = 0.94;
  options.on_progress = nullptr;
  options.cutoff = solver::kUnlimited;
  options.memory_limit = kShareOfLimit * as_limit(tight.memory_limit);
  if (busy_time(tight.program.summary) < kMisjudged * tight.solution.cost ||
      tight.solution.peak <= options.memory_limit || options.effort.is_out_of_time())
    return;
  if (const Solution solution = solve(allowed, options).solution; solution.fits) offer(realise(solution));
}

/// The free search is not exact, and does not see the simulation, so each preset gets a chance to beat it.
/// Each stops as soon as its bound shows that it cannot.
void StepPlanner::try_presets(SolveOptions options) {
  if (fits()) {
    // A step takes about as long as its objective would be if every background move were hidden.
    constexpr double kMargin = 1.002;
    const double overcounted =
        setting_.background_weight - rounded_weight(setting_.cluster.gpu.overlap_slowdown);
    const double time = busy_time(summary());
    const double ranks = setting_.mesh.pipeline_size();
    options.cutoff = kMargin * std::max(time / (1 + kStepTie), ties_.front().solution.cost) +
                     std::max(0.0, overcounted) * ranks * static_cast<double>(summary().comm);
    // The more of a step is communication, the less the objective says of it.
    const double exposed = ranks * static_cast<double>(summary().exposed_comm());
    options.cutoff += 2 * exposed * exposed / std::max(1.0, time);
    if (found_.solution.lower_bound >= options.cutoff) return;
  }
  if (options.effort.is_out_of_time()) return;
  // A preset opens few communicators, so it may have more room than the free search expected.
  options.memory_limit = as_limit(tensor_limit(options_, 0));
  const std::vector<Shortlists> states =
      states_of_presets(formulation_, fits() ? options.memory_limit : solver::kUnlimited);
  std::vector<Solution> solutions(states.size());
  SolveOptions serial = options;
  serial.effort.threads = 1;
  serial.on_progress = nullptr;
  parallel_for(count(states), options.effort.threads,
               [&](int index) { solutions[index] = solve_within(formulation_, states[index], serial); });
  for (int index = 0; index < count(states); ++index) {
    const Solution& solution = solutions[index];
    note_peak(solution);
    if (!solution.fits || solution.cost >= options.cutoff) continue;
    std::optional<Candidate> rival = made_to_fit(realise(solution), states[index], options);
    if (!rival) continue;
    rivals_.push_back(rival->program.summary);
    add_headroom(*rival, &states[index], options);
    offer(std::move(*rival));
  }
}

void StepPlanner::search(SolveOptions options, std::optional<Nanoseconds> to_beat) {
  if (!is_free()) allowed_ = states_for(formulation_, options_.strategy, options_.seed);
  const double most = as_limit(tensor_limit(options_, 0));
  options.memory_limit = searched_limit_ = as_limit(expected_limit(options_, setting_.mesh));
  if (is_searched()) {
    found_ = solve(is_free() ? nullptr : &allowed_, options);
    if (!found_.solution.fits && found_.solution.peak <= most) {
      options.memory_limit = searched_limit_ = most;
      found_ = solve(is_free() ? nullptr : &allowed_, options);
    }
  } else {
    solver::Choice choice;
    for (const std::vector<int>& states : allowed_) choice.push_back(states[0]);
    const Appraisal own = appraise(formulation_, choice, options.effort.threads);
    searched_limit_ = most;
    found_ = {{choice, own.cost, own.peak, own.cost, own.peak <= most}, allowed_};
    if (!setting_.mesh.has_pipeline()) least_memory_ = static_cast<int64_t>(own.peak);
    note_peak(found_.solution);
  }
  if (!found_.solution.fits) return;
  is_short_of_memory_ = is_searched() && is_tight(found_.solution, options.memory_limit);
  Candidate first = realise(found_.solution);
  is_beaten_ = !first.fits() && to_beat && first.time() >= *to_beat;
  if (!is_beaten_) make_fit(std::move(first), options);
}

/// The first search is kept short, since most recipes and meshes lose. The winner's gap is worth more work.
void StepPlanner::narrow_gap(SolveOptions options) {
  // A gap of over two ties may hide a faster plan, and gets up to about a second's work.
  constexpr double kWideGap = 0.01;
  constexpr solver::Goal kGoal{0.0075, 1e9};
  Solution& found = found_.solution;
  if (found.cost <= (1 + kWideGap) * found.lower_bound || options.effort.is_out_of_time()) return;
  options.goal = kGoal;
  Solution again = solve_within(formulation_, {}, options);
  again.lower_bound = found.lower_bound = std::max(found.lower_bound, again.lower_bound);
  if (!is_better(again, found)) return;
  found = std::move(again);
  make_fit(realise(found), options);
}

void StepPlanner::refine(SolveOptions options) {
  options.memory_limit = searched_limit_;
  if (fits() && is_free() && found_.shortlists.empty()) narrow_gap(options);
  if (fits() && is_searched())
    add_headroom(*std::ranges::min_element(ties_, {}, &Candidate::time), is_free() ? nullptr : &allowed_,
                 options);
  if (is_free()) try_presets(options);
}

void StepPlanner::improve(SolveOptions options) {
  if (!fits()) return;
  options.memory_limit = searched_limit_;
  const double before = found_.solution.cost;
  improve_until_deadline(formulation_, is_free(), options, found_);
  if (found_.solution.cost < before) make_fit(realise(found_.solution), options);
}

double StepPlanner::lower_bound(std::optional<int64_t> limit) const {
  return std::max(static_cast<double>(least_compute_),
                  found_.solution.bound_within(as_limit(limit), searched_limit_));
}

void StepPlanner::reject() {
  const std::string plans = is_free() ? "plan" : options_.strategy + " plan";
  const std::string least = fmt::format("{} ({} bytes)", format_bytes(least_memory_), least_memory_);
  const char* const of_state = setting_.outside_state ? " with AdamW's state" : "";
  if (!options_.fits_gpu) {
    throw OutOfMemory(least_memory_,
                      "no {} fits in {} a rank on {}. The least memory that one needs{} is {}: give --memory "
                      "{}, more GPUs, or a smaller batch",
                      plans, format_bytes(options_.memory_limit.value_or(0)), to_string(setting_.mesh),
                      of_state, least, format_bytes_as_flag(least_memory_));
  }
  throw OutOfMemory(
      least_memory_,
      "no {} fits in the {} of {} on {}, of which CUDA, NCCL and the allocator leave about {} for tensors. "
      "The least memory that one needs{} is {}: give more GPUs or a smaller batch, or --memory {} to plan it "
      "anyway",
      plans, format_bytes(setting_.cluster.gpu.memory_bytes), setting_.cluster.gpu.name,
      to_string(setting_.mesh),
      format_bytes(std::min(expected_limit(options_, setting_.mesh).value_or(0), least_memory_)), of_state,
      least, format_bytes_as_flag(least_memory_));
}

PlannedProgram StepPlanner::finish() {
  warn_of_fallbacks(setting_.graph(), space_.op_order());
  if (options_.on_problem) {
    const Shortlists lists = is_free() && fits()
                                 ? with_states(found_.shortlists, ties_.front().solution.choice)
                                 : found_.shortlists;
    options_.on_problem(formulation_.problem(lists, options_.threads),
                        fits() ? as_limit(memory_limit()) : searched_limit_);
  }
  return take_best();
}

PlannedProgram StepPlanner::adopt(Solution solution) {
  if (!setting_.mesh.has_pipeline()) least_memory_ = static_cast<int64_t>(solution.peak);
  if (solution.fits || setting_.mesh.has_pipeline()) offer(realise(solution));
  found_.solution = std::move(solution);
  found_.solution.bound_lines.clear();
  return take_best();
}

PlannedProgram StepPlanner::take_best() {
  if (!fits()) reject();
  Candidate& best = ties_.front();
  if (options_.is_for_pytorch) check_pytorch_can_run(best.program);
  Plan plan{setting_,
            {},
            {},
            best.memory_limit,
            options_.fits_gpu,
            options_.strategy,
            options_.seed,
            options_.is_explicit,
            is_narrowed()};
  record_program(best.program, std::llround(lower_bound(best.memory_limit)), plan);
  return {std::move(plan), std::move(best.program)};
}

}  // namespace dtplan
