#include "planner/search/column_generation/shortlist_search.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <memory>
#include <queue>
#include <set>
#include <tuple>
#include <utility>

#include "planner/base/arithmetic.h"
#include "planner/base/log.h"
#include "planner/search/column_generation/dual_bound.h"
#include "planner/search/column_generation/folded_graph.h"
#include "planner/solver/core/multipliers.h"

namespace dtplan::column_generation {
namespace {

using solver::Multipliers;

/// Moves one multiplier onto another time step: the move of least multiplier times distance.
void merge_one_time_step(Multipliers& multipliers) {
  std::tuple<double, int, int> best = {std::numeric_limits<double>::infinity(), 0, 0};
  for (int from = 0; from < count(multipliers.time_steps); ++from) {
    for (int to = 0; to < count(multipliers.time_steps); ++to) {
      const double shift =
          multipliers.per_byte[from] * std::abs(multipliers.time_steps[from] - multipliers.time_steps[to]);
      if (from != to) best = std::min(best, {shift, from, to});
    }
  }
  const auto [shift, from, to] = best;
  multipliers.per_byte[to] += multipliers.per_byte[from];
  multipliers.per_byte.erase(multipliers.per_byte.begin() + from);
  multipliers.time_steps.erase(multipliers.time_steps.begin() + from);
}

Multipliers scaled(Multipliers multipliers, double factor) {
  for (double& multiplier : multipliers.per_byte) multiplier *= factor;
  return multipliers;
}

/// The same total on at most `max_time_steps` time steps, none of which has a negligible share.
Multipliers merged(Multipliers multipliers, int max_time_steps) {
  // So small a multiplier hardly moves the bound, yet it keeps the layers on its two sides from folding.
  constexpr double kNegligibleShare = 2e-3;
  const double least = kNegligibleShare * multipliers.total();
  while (count(multipliers.time_steps) > max_time_steps ||
         (multipliers.time_steps.size() > 1 && std::ranges::min(multipliers.per_byte) < least))
    merge_one_time_step(multipliers);
  return multipliers;
}

/// Adds the `wanted` states of least score that `states` lacks.
void add_least(const std::vector<double>& scores, int wanted, std::vector<int>& states) {
  std::vector<int> ranked = solver::indices(scores.size());
  const auto last = ranked.begin() + std::min(wanted, count(ranked));
  std::ranges::partial_sort(ranked, last, {}, [&](int state) { return std::pair(scores[state], state); });
  std::copy_if(ranked.begin(), last, std::back_inserter(states),
               [&](int state) { return std::ranges::count(states, state) == 0; });
}

/// Each node comes once it is the one most heavily tied to those before it, so that a tie among its states is
/// settled by the largest tensors.
std::vector<int> decision_order(const RelaxedGraph& relaxed, const FoldedGraph& folded) {
  const auto weight = [&](int edge) {
    return folded.edges[edge].copies * relaxed.bytes(folded.edges[edge].kind);
  };
  std::vector<std::vector<std::pair<double, int>>> ties(folded.nodes.size());
  std::vector<std::pair<double, int>> starts;
  for (int edge = 0; edge < count(folded.edges); ++edge) {
    for (int side = 0; side < 2; ++side)
      ties[folded.node_at(edge, side)].emplace_back(weight(edge), -folded.node_at(edge, 1 - side));
  }
  for (int node = 0; node < count(ties); ++node)
    starts.emplace_back(ties[node].empty() ? 0 : std::ranges::max(ties[node]).first, -node);
  std::ranges::sort(starts, std::greater());

  std::vector<int> order;
  std::vector<bool> is_placed(ties.size());
  std::priority_queue<std::pair<double, int>> frontier;
  for (const auto& start : starts) {
    for (frontier.push(start); !frontier.empty();) {
      const int node = -frontier.top().second;
      frontier.pop();
      if (is_placed[node]) continue;
      is_placed[node] = true;
      order.push_back(node);
      for (const auto& tie : ties[node]) frontier.push(tie);
    }
  }
  return order;
}

/// For each folded node, a few states that look best, the best first. The first states make a plan whose
/// parts suit each other, though many states tie. Out of time, they are only each good by themselves.
std::vector<std::vector<int>> promising_states(const DualBound& dual, const solver::Effort& effort) {
  // The states that a round adds. Tables grow as the square of a shortlist; fewer would need more rounds.
  constexpr int kByRegret = 6;
  const FoldedGraph& folded = dual.folded();
  std::vector<std::vector<int>> states(folded.nodes.size());
  std::vector<double> offers;
  std::vector<double> given;
  for (const int node : decision_order(dual.relaxed(), folded)) {
    std::vector<double> scores = dual.relaxed().costs(folded.nodes[node].example);
    for (const int index : folded.nodes[node].ports) {
      const FoldedGraph::Port& port = folded.ports[index];
      const int other = folded.node_at(port.edge, 1 - port.side);
      given = dual.received(index);
      if (!states[other].empty() && !effort.is_out_of_time()) {
        offers.assign(dual.regrets(other).size(), -std::numeric_limits<double>::infinity());
        offers[states[other][0]] = 0;
        dual.relaxed().send(folded.edges[port.edge].kind, port.side, offers, given);
      }
      for (size_t state = 0; state < scores.size(); ++state) scores[state] += port.repeats * given[state];
    }
    add_least(scores, 1, states[node]);
    add_least(dual.regrets(node), kByRegret, states[node]);
  }
  return states;
}

using solver::Multipliers;
using solver::Solution;

/// Shares of the cost. The search ends at the first gap, which is half a tie, or after much work at a whole
/// tie. It widens the margin only above the second.
constexpr double kGoodGap = 2.5e-3;
constexpr double kFairGap = 7.5e-3;

/// In links; see like_nodes(). The wide margin gives a tighter bound, but folds less, so each sweep costs
/// more.
constexpr int kNarrowMargin = 2, kWideMargin = 6;
/// A cap for one set of multipliers. A bound that stalls ends the sweeps sooner.
constexpr int kManySweeps = 40;
/// In arcs followed, of which a core does about 5e8 a second. One round is made whatever it takes.
constexpr int64_t kLittleWork = 600'000'000, kMaxWork = 8'000'000'000;
/// What a dense solve is charged for each listed state, in the same units.
constexpr int64_t kWorkAListedState = 2000;

class ShortlistSearch {
 public:
  ShortlistSearch(const LayerRuns& runs, const solver::SolveOptions& options)
      : runs_(runs), formulation_(runs.formulation()), options_(options) {}

  ShortlistSolution run() {
    raise_multipliers_until_fit();
    if (!is_cut_off()) solve_shortlists();
    generate_columns();
    if (work_ < kMaxWork && !is_done(kFairGap)) tighten_bound();
    best_.solution.lower_bound = std::min(bound_, best_.solution.cost);
    best_.solution.bound_lines = std::move(bound_lines_);
    return std::move(best_);
  }

 private:
  double gap() const { return best_.solution.fits ? best_.solution.cost - bound_ : solver::kUnlimited; }
  bool is_within(double share) const { return gap() <= share * bound_; }
  bool is_cut_off() const { return bound_ >= options_.cutoff; }
  bool is_done(double share) const {
    return !best_.solution.fits || is_cut_off() || is_within(share) || options_.effort.is_out_of_time();
  }

  void generate_columns() {
    // Once the work is no longer little, a round must save this share of the gap to earn another.
    constexpr int kMaxRounds = 4;
    constexpr double kWorthwhileShare = 0.1;
    for (int round = 0; round < kMaxRounds && !is_done(kGoodGap); ++round) {
      const double before = best_.solution.cost;
      ascend(latest_multipliers_, kManySweeps);
      if (is_done(work_ > kLittleWork ? 2 * kGoodGap : kGoodGap)) return;
      shortlist();
      solve_shortlists();
      const bool has_paid = before - best_.solution.cost >= kWorthwhileShare * gap();
      if (work_ > kLittleWork && (is_within(kFairGap) || !has_paid || work_ > kMaxWork)) return;
    }
  }

  /// Widens the margin, and looks for a better level of multipliers than the shortlists' problem gave.
  void tighten_bound() {
    // A line search on the multipliers' scale: it turns back when the bound does not rise, with shorter
    // steps.
    constexpr int kMaxTrials = 5;
    margin_ = kWideMargin;
    ascend(best_multipliers_, kManySweeps);
    shortlist();
    double factor = 1.4;
    for (int trial = 0; trial < kMaxTrials && work_ < kMaxWork && !is_done(kFairGap); ++trial) {
      if (best_multipliers_.total() == 0) break;
      const double before = bound_;
      ascend(scaled(best_multipliers_, factor), kManySweeps);
      shortlist();
      if (bound_ == before) factor = trial == 0 ? 1 / factor : 1 / std::sqrt(factor);
    }
    if (!is_done(kFairGap)) solve_shortlists();
  }

  /// Half of the time that is left, since messages are of no use without a solve after them.
  solver::Effort effort_for_messages() const {
    solver::Effort effort = options_.effort;
    if (effort.deadline) *effort.deadline -= (*effort.deadline - std::chrono::steady_clock::now()) / 2;
    return effort;
  }

  /// Layers on either side of a time step with a multiplier are not alike, so multipliers are merged where
  /// many would undo the folding. Any multipliers give a true bound.
  std::unique_ptr<DualBound> folded_at(Multipliers& multipliers) {
    // A sweep of some 40 ms is affordable however little is folded.
    constexpr int64_t kSmallWork = 20'000'000;
    for (int max_time_steps = count(multipliers.time_steps);;
         max_time_steps = (count(multipliers.time_steps) + 1) / 2) {
      multipliers = merged(multipliers, max_time_steps);
      auto dual = std::make_unique<DualBound>(formulation_, multipliers, margin_);
      if (!dual_) plain_work_ = dual->work();
      if (multipliers.time_steps.size() <= 1 || dual->work() <= std::max(2 * plain_work_, kSmallWork))
        return dual;
    }
  }

  void ascend(Multipliers multipliers, int max_sweeps) {
    // Sweeps end when so many in a row close under a tenth of the gap. Momentum makes any one sweep erratic.
    constexpr int kStallSweeps = 6;
    constexpr double kWorthwhileShare = 0.1;
    // Messages from far higher multipliers are too large to be a better start than zeros.
    constexpr double kNearMultipliers = 4;
    std::unique_ptr<DualBound> next = folded_at(multipliers);
    if (dual_ && multiplier_sum_ <= kNearMultipliers * multipliers.total()) next->start_from(*dual_);
    dual_ = std::move(next);
    multiplier_sum_ = multipliers.total();

    const double refund = multipliers.time_steps.empty() ? 0 : multiplier_sum_ * options_.memory_limit;
    const solver::Effort effort = effort_for_messages();
    std::vector<double> bests = {-solver::kUnlimited};
    while (count(bests) <= max_sweeps && !is_within(work_ > kLittleWork ? 2 * kGoodGap : kGoodGap) &&
           !is_cut_off()) {
      const std::optional<double> relaxed = dual_->sweep(effort);
      if (!relaxed) break;
      work_ += dual_->work();
      bests.push_back(std::max(bests.back(), *relaxed - refund));
      if (bests.back() > bound_) best_multipliers_ = multipliers;
      bound_ = std::max(bound_, bests.back());
      if (count(bests) <= kStallSweeps || !best_.solution.fits) continue;
      if (bests.back() - bests.end()[-1 - kStallSweeps] <
          kWorthwhileShare * (best_.solution.cost - bests.back()))
        break;
    }
    bound_lines_.push_back({bests.back() + refund, multiplier_sum_});
    logging::debug("{} sweeps over {} folded nodes, at {} multipliers adding to {:.4g}: bound {:.6g}",
                   bests.size() - 1, dual_->folded().nodes.size(), multipliers.time_steps.size(),
                   multiplier_sum_, bests.back());
    report();
  }

  void shortlist() {
    const std::vector<std::vector<int>> promising = promising_states(*dual_, effort_for_messages());
    for (int node = 0; node < count(promising); ++node) {
      const int kind = formulation_.nodes()[dual_->folded().nodes[node].example].kind;
      by_kind_[kind].insert(promising[node].begin(), promising[node].end());
    }
    suggested_.clear();
    for (const int node : dual_->folded().node_of) suggested_.push_back(promising[node][0]);
  }

  /// The first shortlists must hold a plan that fits. The multipliers do not depend on the limit, so the
  /// least memory that a failed search names is found again when it is given.
  void raise_multipliers_until_fit() {
    // Each new multiplier is four times the last, from a quarter of cost / peak to where memory outweighs
    // time. Only the states are wanted here, not the bound, so a few sweeps do.
    constexpr int kMaxRises = 5;
    constexpr int kFewSweeps = 6;
    Multipliers multipliers;
    for (int rise = 0; rise <= kMaxRises; ++rise) {
      ascend(multipliers, kFewSweeps);
      if (is_cut_off()) return;
      shortlist();
      const Appraisal suggested = appraise(formulation_, suggested_, options_.effort.threads);
      if (suggested.peak <= options_.memory_limit || options_.effort.is_out_of_time()) return;
      multipliers.time_steps.push_back(suggested.peak_time_step);
      multipliers.per_byte.push_back(suggested.cost / suggested.peak * std::pow(4, rise - 1));
    }
  }

  /// Nodes of one kind share a shortlist, so that like layers have equal tables.
  void solve_shortlists() {
    Shortlists shortlists;
    size_t states = 0;
    for (const Formulation::ChoiceNode& node : formulation_.nodes())
      states += shortlists.emplace_back(by_kind_[node.kind].begin(), by_kind_[node.kind].end()).size();
    if (std::exchange(listed_states_, states) == states) return;
    // A node that serves every layer would tie their choices together, where some must differ to fit.
    std::vector<int> readers(shortlists.size());
    for (const Formulation::Transfer& transfer : formulation_.transfers()) {
      if (const int node = transfer.source.node; ++readers[node] == kLinksOfAHub)
        shortlists[node] = {suggested_[node]};
    }
    work_ += kWorkAListedState * static_cast<int64_t>(states);
    solver::SolveOptions options = options_;
    options.on_progress = nullptr;  // Its bound is not for all plans.
    options.cutoff = solver::kUnlimited;
    Solution found = runs_.solve(shortlists, options).solution;
    logging::debug("shortlists of {} states a node: cost {:.6g}, peak {:.6g}, bound {:.6g}",
                   states / shortlists.size(), found.cost, found.peak, found.lower_bound);
    if (found.fits) latest_multipliers_ = found.multipliers;
    if (is_better(found, best_.solution)) best_ = {std::move(found), std::move(shortlists)};
    report();
  }

  void report() {
    best_.solution.lower_bound = bound_;
    if (options_.on_progress) options_.on_progress(best_.solution);
  }

  const LayerRuns& runs_;
  const Formulation& formulation_;
  const solver::SolveOptions& options_;
  std::unique_ptr<DualBound> dual_;
  double multiplier_sum_ = 0;  ///< Of `dual_`.
  int64_t plain_work_ = 0;
  int margin_ = kNarrowMargin;
  int64_t work_ = 0;
  HashMap<int, std::set<int>> by_kind_;
  solver::Choice suggested_;  ///< By the latest messages.
  size_t listed_states_ = 0;
  Multipliers latest_multipliers_, best_multipliers_;
  double bound_ = 0;
  std::vector<Solution::BoundLine> bound_lines_;
  ShortlistSolution best_;
};

}  // namespace

ShortlistSolution search_by_shortlists(const LayerRuns& runs, const solver::SolveOptions& options) {
  return ShortlistSearch(runs, options).run();
}

}  // namespace dtplan::column_generation
