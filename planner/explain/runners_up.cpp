#include "planner/explain/runners_up.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <vector>

#include "planner/base/parallel.h"
#include "planner/compare/old_choices.h"
#include "planner/plan/pytorch_limits.h"
#include "planner/problem/solving.h"
#include "planner/search/presets/preset_states.h"
#include "planner/solver/core/incidence.h"

namespace dtplan {
namespace {

/// A solved problem, from which the choices of a few nodes can be cut out and made again.
class SolvedProblem {
 public:
  SolvedProblem(solver::Problem problem, solver::Choice choice);

  const solver::Choice& choice() const { return choice_; }
  double peak() const;

  /// The problem over `nodes`, numbered as listed, in which every other node keeps its state. It has only the
  /// costs that they bear on, but all the memory; one more node, of one state, holds the others' share.
  solver::Problem window(const std::vector<int>& nodes) const;

 private:
  solver::Problem problem_;
  solver::Choice choice_;
  solver::Incidence incidence_;
  std::vector<double> profile_;
};

using solver::Table;
using solver::Term;

SolvedProblem::SolvedProblem(solver::Problem problem, solver::Choice choice)
    : problem_(std::move(problem)),
      choice_(std::move(choice)),
      incidence_(problem_),
      profile_(problem_.profile(choice_)) {}

double SolvedProblem::peak() const { return std::ranges::max(profile_); }

solver::Problem SolvedProblem::window(const std::vector<int>& nodes) const {
  solver::Problem part;
  HashMap<int, int> places;
  std::set<int> costs;
  std::set<int> usages;
  for (const int node : nodes) {
    places[node] = part.add_node(problem_.state_counts[node]);
    costs.insert(incidence_.costs(node).begin(), incidence_.costs(node).end());
    usages.insert(incidence_.usages(node).begin(), incidence_.usages(node).end());
  }
  HashMap<int, int> whole_tables;
  const auto inside = [&](const Term& term) -> Term {
    const bool has_row = places.contains(term.row_node);
    if (term.is_unary() || (has_row && places.contains(term.column_node))) {
      return {
          has_row ? places.at(term.row_node) : Term::kUnary, places.at(term.column_node),
          memoized(whole_tables, term.table, [&] { return part.add_table(problem_.tables[term.table]); })};
    }
    const int node = has_row ? term.row_node : term.column_node;
    const solver::Side side(problem_, term, node);
    const auto cell = [&](int, int state) { return side(state, choice_[side.other()]); };
    return {Term::kUnary, places.at(node),
            part.add_table(Table::filled(1, problem_.state_counts[node], cell))};
  };
  for (const int cost : costs) part.costs.push_back(inside(problem_.costs[cost]));

  // Between two time steps at which one of the window's buffers comes or goes, only the fullest matters.
  std::set<int> cuts = {0, problem_.time_steps};
  for (const int usage : usages) cuts.insert({problem_.usages[usage].begin, problem_.usages[usage].end});
  const std::vector<int> starts(cuts.begin(), cuts.end());
  const auto time_step = [&](int original) {
    return static_cast<int>(std::ranges::lower_bound(starts, original) - starts.begin());
  };
  part.time_steps = count(starts) - 1;
  std::vector<double> others;
  others.reserve(part.time_steps);
  for (int own = 0; own < part.time_steps; ++own)
    others.push_back(*std::max_element(profile_.begin() + starts[own], profile_.begin() + starts[own + 1]));
  for (const int id : usages) {
    const solver::Usage& usage = problem_.usages[id];
    part.usages.push_back({inside(usage.bytes), time_step(usage.begin), time_step(usage.end)});
    for (int own = time_step(usage.begin); own < time_step(usage.end); ++own)
      others[own] -= problem_.value(usage.bytes, choice_);
  }
  const int rest = part.add_node(1);
  for (int own = 0; own < part.time_steps; ++own) {
    const int table = part.add_table(Table::filled(1, 1, [&](int, int) { return others[own]; }));
    part.usages.push_back({{Term::kUnary, rest, table}, own, own + 1});
  }
  return part;
}

/// The nodes that are chosen again around a runner-up, and the states that each may take. A larger window
/// finds a cheaper way to suit it, but is solved several times for every tensor that is explained.
constexpr int kWindowNodes = 48;
constexpr int kMaxStates = 64;
/// A node with more neighbours, as a rotary table has, would fill a window with other layers.
constexpr int kHubNeighbours = 12;

/// The axes along which two placements differ in more than which part of a dim they split.
AxisSet differing_axes(const Placement& a, const Placement& b) {
  AxisSet axes = 0;
  for (int axis = 0; axis < count(a); ++axis) {
    if (a[axis].kind != b[axis].kind || a[axis].sub_dim.dim != b[axis].sub_dim.dim) axes |= axis_bit(axis);
  }
  return axes;
}

/// Whether it needs a collective that an explicit graph does not ask for.
bool is_forbidden(const RunnerUp& other) {
  return static_cast<double>(other.extra_time) >= Formulation::kUnaskedCollective / 2;
}

/// Nothing if some op's strategy is not in the search space, as may be in a plan that was edited by hand.
std::optional<solver::Choice> choice_of(const PlannedProgram& planned, const Formulation& formulation,
                                        int threads) {
  const Shortlists lists = old_choices(formulation, planned);
  for (int node = 0; node < count(lists); ++node) {
    if (formulation.nodes()[node].op != kNone && formulation.nodes()[node].states > 1 &&
        lists[node].size() != 1)
      return std::nullopt;
  }
  return solve_within(formulation, lists, {as_limit(planned.plan.memory_limit), {threads}}).choice;
}

class RunnerUpSearch {
 public:
  RunnerUpSearch(const PlanIndex& index, const Formulation& formulation, Shortlists allowed,
                 solver::Choice choice)
      : index_(index),
        formulation_(formulation),
        allowed_(std::move(allowed)),
        choice_(std::move(choice)),
        links_(choice_.size()),
        node_of_(index.graph().tensors.size(), kNone) {
    for (const Formulation::Transfer& transfer : formulation.transfers()) {
      links_[transfer.source.node].push_back(
          {transfer.target.node, transfer.source, index.root(transfer.tensor)});
      links_[transfer.target.node].push_back({transfer.source.node, transfer.target, transfer.tensor});
    }
    for (int input = 0; input < count(index.graph().inputs); ++input)
      node_of_[index.graph().inputs[input].tensor] = formulation.input_port(input).node;
    for (int node = 0; node < count(choice_); ++node) {
      const int op = formulation.nodes()[node].op;
      if (op == kNone) continue;
      for (const TensorId output : index.graph().nodes[op].outputs) node_of_[output] = node;
    }
    is_decision_.resize(choice_.size());
    for (const int node : node_of_) {
      if (node != kNone) is_decision_[node] = true;
    }
  }

  std::vector<RunnersUp> run(const std::vector<TensorId>& tensors, int most, int threads) {
    std::vector<std::vector<int>> windows;
    lists_ = only(choice_);
    for (const TensorId tensor : tensors) {
      windows.push_back(window_around(node_of_[tensor]));
      for (const int node : windows.back()) {
        if (lists_[node].size() == 1) lists_[node] = nearest_states(node);
      }
    }
    solver::Choice listed;
    for (int node = 0; node < count(choice_); ++node)
      listed.push_back(
          static_cast<int>(std::ranges::find(lists_[node], choice_[node]) - lists_[node].begin()));
    const SolvedProblem whole(formulation_.problem(lists_, threads), std::move(listed));
    std::vector<RunnersUp> found(tensors.size());
    parallel_for(count(tensors), threads,
                 [&](int place) { found[place] = rank(whole, windows[place], tensors[place], most); });
    return found;
  }

 private:
  /// A transfer, as one of its ends sees it.
  struct Link {
    int other;
    Formulation::Port port;
    TensorId tensor;
  };

  /// The centre comes first.
  std::vector<int> window_around(int centre) const {
    std::vector<int> nodes = {centre};
    const auto add = [&](int node) {
      if (std::ranges::count(nodes, node) == 0) nodes.push_back(node);
    };
    if (count(choice_) <= kWindowNodes) {
      for (int node = 0; node < count(choice_); ++node) add(node);
    }
    for (size_t next = 0; next < nodes.size(); ++next) {
      const std::vector<Link>& links = links_[nodes[next]];
      if (next > 0 && count(links) > kHubNeighbours) continue;
      for (const Link& link : links) {
        if (count(nodes) < kWindowNodes) add(link.other);
      }
    }
    return nodes;
  }

  /// Those that differ from the plan's state along the fewest axes.
  std::vector<int> nearest_states(int node) const {
    std::vector<int> states = solver::indices(formulation_.nodes()[node].states);
    if (count(states) <= kMaxStates) return states;
    std::vector<AxisSet> differing(states.size());
    for (const Link& link : links_[node]) {
      const RouteTable& routes = formulation_.space().routes(link.tensor);
      const Placement& chosen = routes.placement(formulation_.state(link.port, choice_));
      for (const int state : states)
        differing[state] |= differing_axes(chosen, routes.placement(formulation_.states(link.port)[state]));
    }
    std::ranges::stable_sort(
        states, {}, [&](int state) { return state == choice_[node] ? -1 : std::popcount(differing[state]); });
    states.resize(kMaxStates);
    std::ranges::sort(states);
    return states;
  }

  bool is_allowed(int node, int state) const {
    return allowed_.empty() || allowed_[node].empty() || std::ranges::binary_search(allowed_[node], state);
  }

  /// The places in a node's list that the plan's hand-written strategy leaves open.
  std::vector<int> open_places(int node) const {
    std::vector<int> places;
    for (int place = 0; place < count(lists_[node]); ++place) {
      if (lists_[node][place] == choice_[node] || is_allowed(node, lists_[node][place]))
        places.push_back(place);
    }
    return places;
  }

  Strategy strategy(TensorId tensor, int state) const {
    const SearchSpace& space = formulation_.space();
    const int input = index_.input_of(tensor);
    if (input == kNone) return space.strategy(index_.graph().tensors[tensor].producer, state);
    return {{}, {space.routes(tensor).placement(formulation_.states(formulation_.input_port(input))[state])}};
  }

  RunnersUp rank(const SolvedProblem& whole, const std::vector<int>& nodes, TensorId tensor, int most) const {
    const auto decisions = std::ranges::count_if(nodes, [&](int node) { return is_decision_[node]; });
    RunnersUp found{{},
                    formulation_.nodes()[nodes[0]].states - 1,
                    static_cast<int>(decisions) - 1,
                    nodes.size() == choice_.size()};
    const solver::Problem window = whole.window(nodes);
    solver::Choice present(window.node_count());
    Shortlists open(present.size());
    for (int place = 0; place < count(nodes); ++place) {
      present[place] = whole.choice()[nodes[place]];
      open[place] = open_places(nodes[place]);
    }
    open[0] = solver::indices(window.state_counts[0]);
    std::erase(open[0], present[0]);
    const std::vector<int> others = open[0];

    const double peak = whole.peak();
    const std::optional<int64_t> given = index_.plan().memory_limit;
    const double limit = given ? std::max(static_cast<double>(*given), peak) : solver::kUnlimited;
    // The best of the centre's states that are still open.
    const auto best_within = [&](double bytes) {
      solver::SolveOptions options{bytes};
      if (!found.is_whole_plan) options.goal.work = 0;
      const solver::Solution best = solver::solve(window.restricted(open), options);
      int changed = 0;
      for (int place = 1; place < count(nodes); ++place) {
        changed += is_decision_[nodes[place]] && open[place][best.choice[place]] != present[place] ? 1 : 0;
      }
      const int place = open[0][best.choice[0]];
      return std::pair(
          place, RunnerUp{strategy(tensor, lists_[nodes[0]][place]),
                          std::llround(best.cost - window.cost(present)), std::llround(best.peak - peak),
                          best.peak <= limit, !is_allowed(nodes[0], lists_[nodes[0]][place]), changed});
    };
    while (count(found.best) < most && !open[0].empty()) {
      auto [place, next] = best_within(limit);
      if (!next.fits || is_forbidden(next)) break;
      std::erase(open[0], place);
      found.best.push_back(std::move(next));
    }
    // One that only the memory limit rules out is often the whole reason for a choice.
    if (!given || others.empty()) return found;
    open[0] = others;
    RunnerUp fastest = best_within(solver::kUnlimited).second;
    if (fastest.fits || is_forbidden(fastest) || (fastest.extra_time >= 0 && !found.best.empty()))
      return found;
    // The gain must be its own, and not one that its neighbours would have without it.
    open[0] = {present[0]};
    if (found.best.empty() || fastest.extra_time < best_within(solver::kUnlimited).second.extra_time)
      found.best.push_back(std::move(fastest));
    return found;
  }

  const PlanIndex& index_;
  const Formulation& formulation_;
  Shortlists allowed_;
  solver::Choice choice_;
  std::vector<std::vector<Link>> links_;  ///< By node.
  std::vector<int> node_of_;              ///< By tensor.
  std::vector<bool> is_decision_;         ///< By node: whether it is an input or an op.
  Shortlists lists_;                      ///< The states that the dense problem has.
};

}  // namespace

std::vector<RunnersUp> find_runners_up(const PlanIndex& index, const std::vector<TensorId>& tensors,
                                       const ExplainOptions& options) {
  if (tensors.empty()) return {};
  const int threads = options.threads;
  const Plan& plan = index.plan();
  const Pins pins(plan.model(), plan.mesh);
  const CostModel costs(plan.mesh, plan.cluster);
  SearchSpace space(*plan.step, pins, costs, threads, options.is_for_pytorch ? pytorch_can_split : nullptr);
  Formulation formulation(space, plan.is_explicit, threads);
  formulation.set_background_weight(plan.background_weight);
  if (plan.outside_state) formulation.reserve(*plan.outside_state);
  Shortlists allowed;
  if (find_preset(plan.strategy) != nullptr)
    allowed = allowed_states(formulation, WeightRoles(space), preset_named(plan.strategy).on(plan.mesh));
  std::optional<solver::Choice> choice = choice_of(index.planned(), formulation, threads);
  if (!choice) return {};
  return RunnerUpSearch(index, formulation, std::move(allowed), std::move(*choice))
      .run(tensors, options.runners_up, threads);
}

}  // namespace dtplan
