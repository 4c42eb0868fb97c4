#include "planner/search/step_planner.h"

#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "planner/base/log.h"
#include "planner/base/parallel.h"
#include "planner/plan/pytorch_limits.h"
#include "planner/plan/timeline.h"
#include "planner/plan/verify.h"
#include "planner/plan/xla_limits.h"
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

/// With less of its step exposed than this, a plan is as good as its objective says.
constexpr double kLittleExposed = 2 * kStepTie;

double rounded_weight(double weight) {
  return std::clamp(std::round(weight / kWeightStep) * kWeightStep, kWeightStep, 1.0);
}

bool is_tight(const Solution& solution, double limit) {
  // Memory comes in whole tensors, so a limit can bind though the peak stops somewhat short of it.
  constexpr double kNearlyFull = 0.95;
  const auto prices_memory = [](const Solution::BoundLine& line) { return line.multiplier > 0; };
  return solution.multipliers.total() > 0 || std::ranges::any_of(solution.bound_lines, prices_memory) ||
         solution.peak > kNearlyFull * limit;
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
  if (options_.is_explicit || setting_.mesh.rank_count() == 1 ||
      !setting_.cluster.framework.has(Overlap::gradients))
    return 1;
  const Move reduction{MoveKind::all_reduce, axis_bit(setting_.mesh.axis_count()) - 1};
  const double traffic = kPassesOverWeights * static_cast<double>(costs_.move_time(reduction, bytes, bytes));
  const double room = kHidingShare * static_cast<double>(least_compute_) / graph.microbatches;
  return rounded_weight(1 - (1 - setting_.cluster.gpu.overlap_slowdown) * std::min(1.0, room / traffic));
}

int64_t StepPlanner::work() const {
  // Like transfers share their tables, which take about as long as the arcs between their placements.
  constexpr int kArcsAUnit = 2;
  std::set<int> accesses;
  int64_t arcs = 0;
  for (const Formulation::Transfer& transfer : formulation_.transfers())
    arcs += accesses.insert(transfer.access).second ? formulation_.access(transfer).root().arc_count() : 0;
  return arcs / kArcsAUnit + 4 * int64_t{count(formulation_.nodes())};
}

double StepPlanner::busy_time(const Summary& summary) const {
  return static_cast<double>(summary.step_time - summary.mean_bubble) * setting_.mesh.pipeline_size();
}

ShortlistSolution StepPlanner::solve(const Shortlists* allowed, const SolveOptions& options, bool proves) {
  ShortlistSolution found =
      allowed == nullptr ? solve_freely(runs_, options) : runs_.solve(*allowed, options, proves);
  note_peak(found.solution);
  return found;
}

void StepPlanner::note_peak(const Solution& solution) {
  if (setting_.mesh.has_pipeline()) {
    // Only a lowered plan's memory is exact. A choice that fits is lowered in any case.
    if (!solution.fits && !solution.choice.empty() && !seen_.contains(solution.choice) && !fits())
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
  const std::optional<int64_t> limit = tensor_limit(options_, own_overheads(summary));
  // A plan that does not fit is only a guide to others, and shows what they might do with room to prefetch.
  const bool is_over = limit && summary.tensor_bytes() > *limit;
  const int64_t plain_bytes = summary.tensor_bytes();
  const OverlapStyle style = fits() ? quickest().style : OverlapStyle{};
  if (may_overlap()) {
    if (auto overlapped = overlap_communication(program, costs_, is_over ? std::nullopt : limit, style))
      program = std::move(*overlapped);
  }
  spare_work_ -= 2 * count(program.commands);
  const CriticalShares critical = seen_[solution.choice] = critical_shares(program);
  logging::debug("objective {}, step {}, {:.1f}% exposed, compute {}, communication {}, tensors {}, NCCL {}",
                 format_time(summary.objective), format_time(summary.step_time), 100 * critical.exposed,
                 format_time(summary.compute), format_time(summary.comm),
                 format_bytes(summary.tensor_bytes()), format_bytes(summary.overhead(Overhead::nccl)));
  if (leaders_.empty()) leaders_ = like_layers(formulation_, allowed_);
  return {solution, std::move(program), limit,      likeness_of(solution.choice, leaders_, formulation_),
          style,    critical,           plain_bytes};
}

std::optional<StepPlanner::Candidate> StepPlanner::realise_other(Solution solution) {
  if (!solution.fits || seen_.contains(solution.choice)) return std::nullopt;
  solution.cost = appraise(formulation_, solution.choice, options_.threads).cost;
  return realise(solution);
}

bool StepPlanner::is_worth_work(const Candidate& candidate) const {
  const double hope = (1 - candidate.critical.exposed) * static_cast<double>(candidate.time());
  return may_overlap() && spare_work_ > 0 && candidate.critical.exposed > kLittleExposed &&
         (!fits() || hope < static_cast<double>(std::min(fastest(), rival_step_)));
}

/// Coordinate descent on the style of overlap.
StepPlanner::Candidate StepPlanner::tuned(Candidate candidate) {
  if (!candidate.fits() || candidate.is_tuned || !is_worth_work(candidate)) return candidate;
  candidate.is_tuned = true;
  const Program plain = lower(read_back(formulation_, candidate.solution.choice, setting_));
  const auto gains = [&](OverlapStyle style, double least_gain) {
    spare_work_ -= count(plain.commands);
    std::optional<Program> other = overlap_communication(plain, costs_, candidate.memory_limit, style);
    if (!other || (1 + least_gain) * static_cast<double>(other->summary.step_time) >=
                      static_cast<double>(candidate.time()))
      return false;
    candidate.program = std::move(*other);
    candidate.style = style;
    return true;
  };
  // Large buckets need room in flight, so the two are raised together. That costs memory, so it must gain
  // more.
  constexpr int kManyInFlight = 16;
  for (const int in_flight :
       {candidate.style.in_flight, kManyInFlight + OverlapStyle{}.in_flight - candidate.style.in_flight}) {
    const auto least_gain = [&] { return in_flight > candidate.style.in_flight ? kStepTie : kStepTie / 5; };
    if (in_flight != candidate.style.in_flight)
      gains({candidate.style.bucket_latencies, in_flight}, least_gain());
    const int start = candidate.style.bucket_latencies;
    for (const double factor : {2.0, 0.5}) {
      // The step is not smooth in the size, so one miss is forgiven.
      for (int latencies = start, misses = 0; misses < 2 && spare_work_ > 0;) {
        latencies = static_cast<int>(factor * latencies);
        if (latencies < 2 || latencies > kMaxBucketLatencies) break;
        misses += gains({latencies, in_flight}, least_gain()) ? 0 : 1;
      }
    }
  }
  candidate.critical = seen_[candidate.solution.choice] = critical_shares(candidate.program);
  logging::debug("buckets of {} latencies, {} in flight: step {}", candidate.style.bucket_latencies,
                 candidate.style.in_flight, format_time(candidate.time()));
  return candidate;
}

void StepPlanner::offer(Candidate candidate) {
  if (!candidate.fits()) return;
  ties_.push_back(std::move(candidate));
  const double slowest = std::max(static_cast<double>(fastest()),
                                  (1 + kStepTie) * static_cast<double>(std::min(fastest(), rival_step_)));
  const double per_byte = value_of_memory(quickest().program.summary);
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
  constexpr int kMaxMisses = 2;
  int misses = 0;
  const auto time = static_cast<double>(centre.time());
  const double allowance = (1 + kStepTie) * static_cast<double>(fastest) - time;
  const double ranks = setting_.mesh.pipeline_size();  // The objective is a sum over them.
  TradeOff near(
      formulation_, options_, centre.solution, centre.program,
      is_free() ? states_near(formulation_, found_.shortlists, centre.solution.choice, leaders_) : allowed_,
      leaders_, effort);
  for (const Likeness likeness : {Likeness::in_all, Likeness::in_storage, Likeness::none}) {
    const auto [points, budget] =
        near.frontier(likeness, kShareOfAllowance * allowance * ranks, runs_.runs());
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
      if (spare_work_ <= 0 && seen_.contains(solution.choice)) continue;
      Candidate candidate = realise(solution);
      const double excess = static_cast<double>(candidate.time()) - slowest;
      const bool ties = candidate.is_settled = excess <= 0 && candidate.fits();
      offer(std::move(candidate));
      // In a pipeline, layers that choose differently leave one rank full, and others with room.
      if (ties || (ranks > 1 && !centre.fits() && fits())) return true;
      // A large graph's choices take too long to simulate them all.
      if (runs_.runs() > 0 && (++misses == kMaxMisses || spare_work_ <= 0)) return false;
      most = solution.cost - std::max(1.0, ranks * excess / 2);
    }
    if ((centre.fits() && centre.likeness <= likeness) || effort.is_out_of_time()) break;
  }
  return false;
}

void StepPlanner::break_ties(const solver::Effort& effort) {
  if (!fits() || !is_searched() || ties_.front().is_settled || effort.is_out_of_time()) return;
  // A copy, since offers move the others about.
  const Candidate centre = quickest();
  const Summary& summary = centre.program.summary;
  const bool is_tiny = value_of_memory(summary) * static_cast<double>(summary.tensor_bytes()) <
                       kStepTie * static_cast<double>(summary.step_time);
  if (!is_tiny || centre.likeness != Likeness::in_all)
    break_ties_near(centre, std::min(rival_step_, centre.time()), effort);
  ties_.front().is_settled = true;
}

Shortlists StepPlanner::near_states() const {
  return is_free() ? states_near(formulation_, found_.shortlists,
                                 (fits() ? quickest().solution : found_.solution).choice, leaders_)
                   : allowed_;
}

/// The solver fills memory to the limit. Where that leaves moves exposed, this solves again with the room
/// that the scheduler would take to hide them, and with half of that.
void StepPlanner::add_headroom(const Candidate& tight, const Shortlists& lists, SolveOptions options) {
  if (!tight.memory_limit || !is_worth_work(tight) || !is_tight(tight.solution, as_limit(tight.memory_limit)))
    return;
  const Program plain = lower(read_back(formulation_, tight.solution.choice, setting_));
  const std::optional<Program> roomy = overlap_communication(plain, costs_, std::nullopt, tight.style);
  spare_work_ -= 2 * count(plain.commands);
  if (!roomy ||
      (1 + kStepTie) * static_cast<double>(roomy->summary.step_time) >= static_cast<double>(tight.time()))
    return;
  const auto wanted = static_cast<double>(roomy->summary.tensor_bytes() - *tight.memory_limit);
  const double peak = tight.solution.peak;  // Offers move `tight` about.
  is_short_of_memory_ = true;
  for (const double share : {1.0, 0.5}) {
    options.memory_limit = std::max(0.0, peak - std::ceil(share * wanted));
    if (spare_work_ <= 0 || options.effort.is_out_of_time()) return;
    Solution solution = solve(&lists, options).solution;
    solution.fits = !solution.choice.empty();  // If nothing is that lean, the leanest has the most room.
    if (std::optional<Candidate> leaner = realise_other(std::move(solution)))
      offer(tuned(std::move(*leaner)));
  }
}

CriticalShares StepPlanner::usual_shares() const {
  CriticalShares usual;
  const double slowdown = setting_.cluster.gpu.overlap_slowdown;
  const double exposed =
      std::clamp((setting_.background_weight - slowdown) / std::max(1 - slowdown, kWeightStep), 0.0, 1.0);
  usual.shares = {{{1, exposed, exposed}, {1, exposed, exposed}, {1, 1, 1}}};
  return usual;
}

/// NCCL's buffers for all-to-alls are a fixed charge that no table holds. This solves with none, in the
/// memory that is then free.
void StepPlanner::avoid_pairs(SolveOptions options) {
  if (!options_.fits_gpu || !is_short_of_memory_ || options_.is_explicit ||
      named_expert_axis(*setting_.step, setting_.mesh) != kNone || options.effort.is_out_of_time())
    return;
  if (fits() &&
      static_cast<double>(fastest()) <= (1 + kLittleExposed) * static_cast<double>(first_summary_->step_time))
    return;
  const CriticalShares usual = usual_shares();
  const Formulation::Prices prices =
      prices_of(formulation_, costs_, setting_.cluster, usual, kUsualBucketLatencies, false);
  const Shortlists lists = near_states();
  // The second try leaves room for the communicators that the first one opened.
  for (int tries = 0; tries < 2; ++tries) {
    std::optional<Candidate> other = realise_other(runs_.solve(lists, options, false, &prices).solution);
    if (!other || (fits() && other->time() >= fastest())) return;
    if (other->fits()) return offer(std::move(*other));
    options.memory_limit = as_limit(other->memory_limit);
  }
}

/// To the objective, an all-reduce is as good as a reduce-scatter and an all-gather, but only those can run
/// as rings. Where much of the step goes on activations' all-reduces, this solves again with them favoured.
void StepPlanner::favour_rings(SolveOptions options) {
  if (!fits() || !may_overlap() || !setting_.cluster.framework.has(Overlap::matmuls) ||
      options.effort.is_out_of_time())
    return;
  const Candidate& best = quickest();
  double reducing = 0;
  for (const Program::Command& command : best.program.commands) {
    const auto* step = command.as<Instruction::Redistribution>();
    if (step != nullptr && step->move.kind == MoveKind::all_reduce &&
        setting_.step->roles[step->tensor] == TensorRole::activation)
      reducing += static_cast<double>(command.time()) * command.runs(setting_.graph());
  }
  // A ring hides about half, so less than this could not gain two ties.
  if (reducing < 2 * kLittleExposed * busy_time(best.program.summary)) return;
  CriticalShares shares = usual_shares();
  shares.of_rings = 0.5;
  const Formulation::Prices prices =
      prices_of(formulation_, costs_, setting_.cluster, shares, best.style.bucket_latencies, true);
  options.memory_limit = std::max(best.solution.peak, std::min(searched_limit_, as_limit(best.memory_limit)));
  options.goal.work = 0;
  if (std::optional<Candidate> other =
          realise_other(runs_.solve(near_states(), options, false, &prices).solution))
    offer(tuned(std::move(*other)));
}

/// Fictitious play between the solver and the simulation: each round solves at the mean of the critical
/// shares of all the plans so far.
void StepPlanner::follow_critical_path(SolveOptions options) {
  constexpr int kMaxRounds = 8;
  if (!fits() || !is_worth_work(quickest())) return;
  const Shortlists lists = near_states();
  CriticalShares mean = usual_shares();
  mean.blend(quickest().critical, 0.5);
  for (int round = 0; round < kMaxRounds && is_worth_work(quickest()) && !options.effort.is_out_of_time();
       ++round) {
    // What the fastest plan's prefetching takes is kept free.
    const Candidate& best = quickest();
    options.memory_limit = std::max(
        best.solution.peak,
        std::min(searched_limit_, as_limit(best.memory_limit)) -
            std::max(0.0, static_cast<double>(best.program.summary.tensor_bytes()) - best.solution.peak));
    const Formulation::Prices prices =
        prices_of(formulation_, costs_, setting_.cluster, mean, best.style.bucket_latencies, true);
    options.goal.work = 0;  // The prices are too rough for the last percent to matter.
    const Solution solution = runs_.solve(lists, options, false, &prices).solution;
    spare_work_ -= work();
    if (!solution.fits) return;
    if (std::optional<Candidate> other = realise_other(solution)) offer(tuned(std::move(*other)));
    mean.blend(seen_.at(solution.choice), 1.0 / (round + 3));
  }
}

/// The free search is not exact, and does not see the simulation, so each preset gets a chance to beat it.
/// Each stops as soon as its bound shows that it cannot.
void StepPlanner::try_presets(SolveOptions options) {
  // On a small graph, all are simulated, since the objective can overrate small moves many times.
  constexpr int kPresets = 8;
  const bool tries_all =
      fits() && is_worth_work(quickest()) && int64_t{kPresets} * 8 * count(program().commands) < spare_work_;
  if (fits() && !tries_all) {
    // A step takes about as long as its objective would be if every background move were hidden.
    constexpr double kMargin = 1.002;
    const double overcounted =
        setting_.background_weight - rounded_weight(setting_.cluster.gpu.overlap_slowdown);
    const double time = busy_time(summary());
    const double ranks = setting_.mesh.pipeline_size();
    options.cutoff = kMargin * std::max(time / (1 + kStepTie), ties_.front().solution.cost) +
                     std::max(0.0, overcounted) * ranks * static_cast<double>(summary().comm);
    // The more of a step is communication, the less the objective says of it.
    const double waiting = ranks * static_cast<double>(summary().exposed_comm());
    options.cutoff += 2 * waiting * waiting / std::max(1.0, time);
    // It counts in full what a framework hides, which may be a third of a step.
    const Framework& framework = setting_.cluster.framework;
    if (framework.overlaps_more() || (framework.has(Overlap::updates) && setting_.graph().microbatches > 1))
      options.cutoff *= 1.5;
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
               [&](int index) { solutions[index] = runs_.solve(states[index], serial).solution; });
  std::vector<std::pair<Candidate, int>> rivals;
  for (int index = 0; index < count(states); ++index) {
    const Solution& solution = solutions[index];
    note_peak(solution);
    if (!solution.fits || solution.cost >= options.cutoff || seen_.contains(solution.choice)) continue;
    if (std::optional<Candidate> rival = made_to_fit(realise(solution), states[index], options))
      rivals.emplace_back(std::move(*rival), index);
  }
  std::ranges::stable_sort(rivals, {}, [](const auto& rival) { return rival.first.time(); });
  options.cutoff = solver::kUnlimited;
  for (auto& [rival, index] : rivals) {
    rival = tuned(std::move(rival));
    offer(rival);
    add_headroom(rival, states[index], options);
  }
}

/// The problem only estimates a pipeline's memory. Where that held the solver back though the lowered plan
/// has room, this moves the limit by the error, and solves again.
void StepPlanner::correct_memory(SolveOptions& options, std::optional<Candidate>& first) {
  constexpr double kLittleRoom = 0.02;
  if (found_.solution.choice.empty() || (found_.solution.fits && !is_tight(found_.solution, searched_limit_)))
    return;
  if (!first && !fits()) return;
  if (!first) first = quickest();  // The leanest, which note_peak() has lowered.
  const double room =
      std::min(searched_limit_, as_limit(first->memory_limit)) - static_cast<double>(first->plain_bytes);
  if (room < 0 || (found_.solution.fits && room < kLittleRoom * searched_limit_)) return;
  SolveOptions looser = options;
  looser.memory_limit = found_.solution.peak + room;
  ShortlistSolution again = is_free() && found_.shortlists.empty()
                                ? solve(nullptr, looser)
                                : solve(&found_.shortlists, looser, !is_free());
  if (!again.solution.fits || again.solution.cost >= found_.solution.cost) return;
  if (is_free() && !found_.shortlists.empty()) {  // Its bound is only for those lists.
    again.solution.bound_lines = found_.solution.bound_lines;
    again.solution.lower_bound =
        std::min(again.solution.cost, found_.solution.bound_within(looser.memory_limit, searched_limit_));
  }
  offer(std::move(*first));
  options.memory_limit = searched_limit_ = looser.memory_limit;
  found_ = std::move(again);
  first = realise(found_.solution);
}

void StepPlanner::search(SolveOptions options, std::optional<Nanoseconds> to_beat) {
  if (!is_free()) allowed_ = states_for(formulation_, options_.strategy, options_.seed);
  const double most = as_limit(tensor_limit(options_, 0));
  options.memory_limit = searched_limit_ = as_limit(expected_limit(options_, setting_.mesh));
  if (is_searched()) {
    found_ = solve(is_free() ? nullptr : &allowed_, options, true);
    if (!found_.solution.fits && !found_.solution.choice.empty() && found_.solution.peak <= most && !fits()) {
      options.memory_limit = searched_limit_ = most;
      found_ = solve(is_free() ? nullptr : &allowed_, options, true);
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
  is_beaten_ = found_.solution.lower_bound >= options.cutoff;
  if (is_beaten_) return;
  options.cutoff = solver::kUnlimited;
  std::optional<Candidate> first;
  if (found_.solution.fits) first = realise(found_.solution);
  if (setting_.mesh.has_pipeline() && is_searched()) correct_memory(options, first);
  if (!first || (!found_.solution.fits && !first->fits())) return;
  is_short_of_memory_ = is_searched() && is_tight(found_.solution, options.memory_limit);
  first_summary_ = first->program.summary;
  is_beaten_ = !first->fits() && to_beat && first->time() >= *to_beat;
  if (is_beaten_) return;
  const bool fits_at_once = first->fits();
  make_fit(std::move(*first), options);
  options.on_progress = nullptr;
  if (!fits_at_once && is_searched()) avoid_pairs(options);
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
  if (fits() && is_free() && found_.shortlists.empty() && !(setting_.mesh.has_pipeline() && runs_.runs() > 0))
    narrow_gap(options);
  options.on_progress = nullptr;
  if (fits()) offer(tuned(quickest()));
  if (fits() && is_searched() && is_worth_work(quickest())) add_headroom(quickest(), near_states(), options);
  if (is_free()) try_presets(options);
  if (is_searched()) follow_critical_path(options);
  if (is_searched()) favour_rings(options);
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
  if (solution.fits || setting_.mesh.has_pipeline()) offer(tuned(realise(solution)));
  found_.solution = std::move(solution);
  found_.solution.bound_lines.clear();
  return take_best();
}

PlannedProgram StepPlanner::take_best() {
  if (!fits()) reject();
  Candidate& best = ties_.front();
  if (options_.is_for_pytorch) check_pytorch_can_run(best.program);
  if (options_.cluster.framework.is_annotated) check_xla_can_run(best.program);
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
