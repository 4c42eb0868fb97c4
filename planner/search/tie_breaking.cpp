#include "planner/search/tie_breaking.h"

#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "planner/base/log.h"
#include "planner/plan/device_memory.h"
#include "planner/problem/like_layers.h"
#include "planner/search/memory_limit.h"
#include "planner/solver/core/tied_problem.h"
#include "planner/solver/lagrangian/lagrangian_solver.h"

namespace dtplan {
namespace {

using solver::Choice;

bool is_input(const Formulation& formulation, int node) {
  return node < count(formulation.space().graph().inputs);
}

void add_once(std::vector<Move>& moves, const Move& move) {
  if (move.is_collective() && std::ranges::count(moves, move) == 0) moves.push_back(move);
}

/// Slope scaling: turns each communicator's fixed charge of memory, at `multiplier` nanoseconds a byte or
/// more, into a toll on each of its collectives. A communicator whose collectives take over twice that charge
/// in time is needed anyway, and gets none. On an axis that the plan never uses, a new one would gather all
/// the weights, so its charge is spread thin.
Formulation::Tolls tolls_near(const Program& program, const Mesh& mesh, const Cluster& cluster,
                              double multiplier) {
  // The buffers of one all-to-all are worth a whole tie, even where memory is ample.
  constexpr double kBytesWorthATie = 4e9;
  const double per_byte =
      std::max(multiplier, kStepTie * static_cast<double>(program.summary.step_time) / kBytesWorthATie);
  struct Use {
    double calls = 0, time = 0;
  };
  std::map<std::pair<AxisSet, bool>, Use> uses;
  AxisSet silent = axis_bit(mesh.axis_count()) - 1;
  for (const Program::Command& command : program.commands) {
    for (const Program::Collective& collective : command.collectives) {
      silent &= ~collective.move.axes;
      for (const bool between_pairs : {false, true}) {
        if (between_pairs && !connects_pairs(collective.move.kind)) continue;
        Use& use = uses[{collective.move.axes, between_pairs}];
        ++use.calls;
        use.time += static_cast<double>(collective.time);
      }
    }
  }
  const AxisSet all = axis_bit(mesh.axis_count()) - 1;
  Formulation::Tolls tolls(all + 1);
  for (AxisSet axes = 1; axes <= all; ++axes) {
    const auto toll = [&](bool between_pairs, int64_t bytes) {
      Use use = uses[{axes, between_pairs}];
      if ((axes & silent) != 0 && !between_pairs) use.calls = static_cast<double>(program.commands.size());
      const double worth = per_byte * static_cast<double>(bytes);
      // Up to this many moves each bear the whole charge. More share this many times the charge.
      constexpr double kFewMoves = 4;
      return use.time > 2 * worth ? 0 : std::ceil(worth / std::max(use.calls / kFewMoves, 1.0));
    };
    const CommunicatorBytes bytes = communicator_bytes(axes, mesh, cluster);
    tolls[axes].of_any = toll(false, bytes.collectives);
    tolls[axes].of_pairs = toll(true, bytes.all_to_all);
  }
  return tolls;
}

}  // namespace

Likeness likeness_of(const Choice& choice, const std::vector<int>& leaders, const Formulation& formulation) {
  // The inputs' nodes come first.
  for (int node = 0; node < count(choice); ++node) {
    if (choice[node] != choice[leaders[node]])
      return is_input(formulation, node) ? Likeness::none : Likeness::in_storage;
  }
  return Likeness::in_all;
}

double value_of_memory(const Summary& summary) {
  constexpr double kShareWorthATie = 0.01;  // A smaller saving is lost in the error of the overheads.
  return kStepTie * static_cast<double>(summary.step_time) /
         (kShareWorthATie * static_cast<double>(summary.device_memory_bytes()));
}

/// The search at one likeness.
class TradeOff::Search {
 public:
  Search(const TradeOff& near, const std::vector<int>& leaders)
      : near_(near), tied_(near.whole_, leaders), promising_(tied_.problem().node_count()) {
    const std::span costs(near.whole_.costs);
    tied_.add_costs(costs.first(near.untolled_costs_));
    untolled_costs_ = tied_.problem().costs.size();
    tied_.add_costs(costs.subspan(near.untolled_costs_));
    Choice own = near.plan_.choice;
    for (int node = 0; node < count(own); ++node) {
      const std::vector<int>& list = near.lists_[node];
      if (!list.empty())
        own[node] = static_cast<int>(std::ranges::lower_bound(list, own[node]) - list.begin());
      promising_[tied_.node_of(node)].insert(own[node]);
    }
    watch_peak(own);
  }

  /// Returns the least peak that it came upon.
  double suggest_states() {
    // Each round is a solve, and goes on only if the peak has moved to a new time step.
    constexpr int kMaxLeanRounds = 3;
    // A multiplier that spends a whole tie on a third of the memory. It finds the savings that are nearly
    // free.
    const double highest = value_of_memory(near_.program_.summary);
    const double lowest = 3 * kStepTie * near_.plan_.cost / std::max(near_.plan_.peak, 1.0);
    const double multiplier = near_.plan_.multipliers.total();
    double least = solver::kUnlimited;
    for (int round = 0; round < kMaxLeanRounds; ++round) {
      const auto [peak, is_new] = watch_peak(suggest(std::max(highest, 4 * multiplier)));
      least = std::min(least, peak);
      if (!is_new || near_.effort_.is_out_of_time()) break;
    }
    return std::min(least, watch_peak(suggest(std::max(std::min(lowest, highest), multiplier / 2))).first);
  }

  /// The cheapest choice of the suggested states that fits beside its own communicators, and within `limit`.
  std::optional<Point> fitting(double limit, bool has_tolls) {
    const auto limit_beside = [&](int64_t nccl) {
      const std::optional<int64_t> room =
          tensor_limit(near_.options_, nccl + own_overheads(near_.program_.summary) -
                                           near_.program_.summary.overhead(Overhead::nccl));
      return room ? std::min(limit, static_cast<double>(*room)) : limit;
    };
    // Each round leaves room for more than the last, so it ends.
    std::optional<Point> found = within(limit_beside(0), has_tolls);
    while (found && found->solution.peak > limit_beside(found->nccl))
      found = within(limit_beside(found->nccl), has_tolls);
    return found;
  }

 private:
  std::optional<Point> within(double limit, bool has_tolls) {
    Shortlists lists;
    for (const std::set<int>& states : promising_) lists.emplace_back(states.begin(), states.end());
    solver::SolveOptions options{limit, near_.effort_};
    options.goal.work = 0;
    // A peak that moves on after so many goes from layer to layer, and would take a solve for each.
    constexpr int kMaxPeaks = 8;
    for (int round = 0; round < kMaxPeaks; ++round) {
      solver::Problem problem = tied_.problem().restricted(lists);
      if (!has_tolls) problem.costs.resize(untolled_costs_);
      solver::Solution found = solver::solve(problem, options);
      if (!found.fits) return std::nullopt;
      for (int node = 0; node < count(lists); ++node) found.choice[node] = lists[node][found.choice[node]];
      const Choice choice = tied_.expand(found.choice);
      const auto [peak, is_new] = watch_peak(choice, limit);
      if (peak <= limit) return point(choice, peak);
      if (!is_new || near_.effort_.is_out_of_time()) break;
    }
    return std::nullopt;
  }

  /// A choice's peak. If that is over `allowed` its time step is watched, and it says whether that is new.
  std::pair<double, bool> watch_peak(const Choice& choice, double allowed = -1) {
    const std::vector<double> profile = near_.whole_.profile(choice);
    const auto peak = std::ranges::max_element(profile);
    return {*peak, *peak > allowed && tied_.watch(static_cast<int>(peak - profile.begin()))};
  }

  Choice suggest(double per_byte) {
    const solver::Problem& problem = tied_.problem();
    const Choice choice =
        solver_.solve(std::vector(problem.usages.size(), per_byte / problem.time_steps), Depth::quick).choice;
    for (int node = 0; node < count(choice); ++node) promising_[node].insert(choice[node]);
    return tied_.expand(choice);
  }

  Point point(Choice choice, double peak) const {
    double cost = 0;
    for (size_t term = 0; term < near_.untolled_costs_; ++term)
      cost += near_.whole_.value(near_.whole_.costs[term], choice);
    for (int node = 0; node < count(choice); ++node) {
      if (!near_.lists_[node].empty()) choice[node] = near_.lists_[node][choice[node]];
    }
    // The collectives inside ops are taken to stay as they are.
    std::vector<Move> collectives;
    for (const Program::Command& command : near_.program_.commands) {
      for (const Program::Collective& collective : command.collectives) {
        if (command.sharded) add_once(collectives, collective.move);
      }
    }
    const Formulation& formulation = near_.formulation_;
    for (const Formulation::Transfer& transfer : formulation.transfers()) {
      formulation.access(transfer).for_each_move(formulation.state(transfer.source, choice),
                                                 formulation.state(transfer.target, choice),
                                                 [&](const Move& move) { add_once(collectives, move); });
    }
    return {{std::move(choice), cost, peak, 0, true},
            nccl_bytes(collectives, formulation.space().mesh(), near_.options_.cluster)};
  }

  using Depth = solver::LagrangianSolver::Depth;

  const TradeOff& near_;
  solver::TiedProblem tied_;
  size_t untolled_costs_ = 0;
  solver::LagrangianSolver solver_{tied_.problem(), near_.effort_};
  std::vector<std::set<int>> promising_;  ///< By tied node.
};

TradeOff::TradeOff(const Formulation& formulation, const PlanOptions& options, const solver::Solution& plan,
                   const Program& program, Shortlists lists, const std::vector<int>& leaders,
                   const solver::Effort& effort)
    : formulation_(formulation),
      options_(options),
      plan_(plan),
      program_(program),
      lists_(std::move(lists)),
      leaders_(leaders),
      effort_(effort),
      whole_(formulation.problem(lists_, effort.threads,
                                 tolls_near(program, formulation.space().mesh(), options.cluster,
                                            options.fits_gpu ? plan.multipliers.total() : 0))),
      untolled_costs_(whole_.costs.size() - formulation.transfers().size()) {
  lists_.resize(leaders.size());
}

TradeOff::Frontier TradeOff::frontier(Likeness likeness, double allowance, int runs) {
  std::vector<int> leaders = leaders_;
  const std::vector<int> freer = runs > 0 && likeness != Likeness::in_all
                                     ? like_layers(formulation_, lists_, runs)
                                     : solver::indices(leaders.size());
  for (int node = 0; node < count(leaders); ++node) {
    if (likeness == Likeness::none || (likeness == Likeness::in_storage && !is_input(formulation_, node)))
      leaders[node] = freer[node];
  }
  Search search(*this, leaders);
  const double least = search.suggest_states();

  // A plan that does not fit is charged for its excess at the solver's multipliers.
  const std::optional<int64_t> room = tensor_limit(options_, own_overheads(program_.summary));
  const double excess = std::max(0.0, plan_.peak - static_cast<double>(room.value_or(INT64_MAX)));
  Frontier frontier{{}, plan_.cost + plan_.multipliers.total() * excess + allowance};
  std::vector<std::pair<bool, double>> starts;
  for (const bool has_tolls : {true, false}) {
    std::optional<Point> fastest = search.fitting(solver::kUnlimited, has_tolls);
    if (!fastest || (!starts.empty() && frontier.points[0].nccl == fastest->nccl &&
                     frontier.points[0].solution.cost <= fastest->solution.cost))
      continue;
    frontier.budget = std::min(frontier.budget, fastest->solution.cost + allowance);
    starts.emplace_back(has_tolls, fastest->solution.peak);
    frontier.points.push_back(std::move(*fastest));
  }

  // The bisection finds the leanest to a sixteenth of the range, or to where a saving is no longer worth a
  // solve.
  constexpr int kMaxRounds = 5;
  constexpr double kMinSaving = 0.003;
  for (size_t start = 0; start < starts.size(); ++start) {
    if (frontier.points[start].solution.cost > frontier.budget) continue;
    auto [has_tolls, peak] = starts[start];
    double too_low = least;
    for (int round = 0; round < kMaxRounds && peak - too_low > kMinSaving * peak; ++round) {
      const double limit = round == 0 ? least : std::floor((too_low + peak) / 2);
      std::optional<Point> leaner = search.fitting(limit, has_tolls);
      if (!leaner || leaner->solution.cost > frontier.budget) {
        too_low = limit;
        continue;
      }
      peak = leaner->solution.peak;
      frontier.points.push_back(std::move(*leaner));
    }
  }

  const double per_byte = value_of_memory(program_.summary);
  std::ranges::stable_sort(frontier.points, {}, [&](const Point& point) {
    const double cost = point.solution.cost;
    const double bytes = point.solution.peak + static_cast<double>(point.nccl);
    return cost > frontier.budget ? std::pair(true, cost) : std::pair(false, cost + per_byte * bytes);
  });
  for (const Point& point : frontier.points) {
    logging::debug("likeness {}: cost {:.6g} of at most {:.6g}, peak {:.6g}, NCCL {}",
                   static_cast<int>(likeness), point.solution.cost, frontier.budget, point.solution.peak,
                   format_bytes(point.nccl));
  }
  return frontier;
}

}  // namespace dtplan
