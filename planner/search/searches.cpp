#include "planner/search/searches.h"

#include <cmath>
#include <utility>

#include "planner/search/column_generation/shortlist_search.h"
#include "planner/search/presets/eager.h"
#include "planner/search/presets/preset_states.h"

namespace dtplan {
namespace {

using solver::Solution;
using solver::SolveOptions;

/// Solving on full tables takes time as the cube of a node's states.
bool can_afford_tables(const Formulation& formulation) {
  // Below either figure the full tables are cheap, and their bound is tighter than column generation's.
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

solver::Choice random_choice(const Formulation& formulation, uint64_t seed) {
  solver::Choice choice;
  for (const Formulation::ChoiceNode& node : formulation.nodes())
    choice.push_back(static_cast<int>(mix(mix(0, seed), choice.size()) % node.states));
  return choice;
}

/// An empty list has every state already.
void add_state(std::vector<int>& list, int state) {
  if (!list.empty()) solver::insert_sorted(list, state);
}

}  // namespace

ShortlistSolution solve_freely(const LayerRuns& runs, const SolveOptions& options) {
  // Column generation folds only layers far from any irregularity, so a pipeline's cuts leave it most of the
  // graph. Up to so many states, tied layers on full tables are several times quicker, though they prove no
  // bound.
  constexpr int kManyStates = 400;
  const Formulation& formulation = runs.formulation();
  if (can_afford_tables(formulation)) return runs.solve({}, options, true);
  if (!formulation.space().mesh().has_pipeline() || runs.runs() == 0 ||
      std::ranges::max(formulation.nodes(), {}, &Formulation::ChoiceNode::states).states > kManyStates)
    return column_generation::search_by_shortlists(runs, options);
  ShortlistSolution found = runs.solve({}, options);
  found.solution.lower_bound = 0;
  found.solution.bound_lines.clear();
  return found;
}

Shortlists states_for(const Formulation& formulation, const std::string& strategy, uint64_t seed) {
  if (strategy == "eager") return only(eager_choice(formulation));
  if (strategy == "random") return only(random_choice(formulation, seed));
  const WeightRoles roles(formulation.space());
  const Preset& preset = preset_named(strategy);
  if (preset.has_expert_axis && !roles.has_experts())
    throw InputError("{} splits experts, but no matmul of this graph takes a stack of weights; leave out +ep",
                     strategy);
  return allowed_states(formulation, roles, preset.on(formulation.space().mesh()));
}

std::vector<Shortlists> states_of_presets(const Formulation& formulation, double memory_limit) {
  const WeightRoles roles(formulation.space());
  const Graph& graph = formulation.space().graph();
  const bool has_updates = !graph.nodes.empty() && graph.nodes.back().phase == Phase::update;
  std::vector<PresetAxes> seen;
  std::vector<Shortlists> states;
  for (const Preset& preset : presets(roles.has_experts())) {
    PresetAxes axes = preset.on(formulation.space().mesh());
    axes.expert_axis = roles.expert_axis(axes);
    if (!has_updates) axes.state_axes = axes.gradient_axes = axes.sharding_axes;
    if (std::ranges::count(seen, axes) > 0) continue;
    seen.push_back(axes);
    if (stored_bytes(formulation, roles, axes) <= memory_limit)
      states.push_back(allowed_states(formulation, roles, axes));
  }
  return states;
}

Shortlists with_states(Shortlists lists, const solver::Choice& choice) {
  for (size_t node = 0; node < lists.size(); ++node) add_state(lists[node], choice[node]);
  return lists;
}

Shortlists states_near(const Formulation& formulation, const Shortlists& found, const solver::Choice& choice,
                       const std::vector<int>& leaders) {
  if (found.empty()) return {};
  // A preset that leaves a node more states than this has no opinion of it.
  constexpr int kFewStates = 4;
  Shortlists lists = with_states(found, choice);
  const WeightRoles roles(formulation.space());
  for (const char* name : {"fsdp", "fsdp+tp"}) {
    const Shortlists sharded =
        allowed_states(formulation, roles, preset_named(name).on(formulation.space().mesh()));
    for (size_t node = 0; node < lists.size(); ++node) {
      if (count(sharded[node]) > kFewStates) continue;
      for (const int state : sharded[node]) add_state(lists[node], state);
    }
  }
  for (size_t node = 0; node < lists.size(); ++node) {
    if (lists[node] == lists[leaders[node]]) continue;
    for (const int state : lists[node]) add_state(lists[leaders[node]], state);
  }
  for (size_t node = 0; node < lists.size(); ++node) lists[node] = lists[leaders[node]];
  return lists;
}

void improve_until_deadline(const Formulation& formulation, bool is_free, SolveOptions options,
                            ShortlistSolution& found) {
  // A fiftieth of a tie: no gain within it could change the plan's standing.
  constexpr double kNegligibleGap = 1e-4;
  Solution& best = found.solution;
  if (options.effort.is_out_of_time() || !best.fits ||
      best.cost - best.lower_bound <= kNegligibleGap * best.cost)
    return;
  const bool bounds_all = !is_free || found.shortlists.empty();
  options.goal = {kNegligibleGap, solver::kUnlimited};
  if (!bounds_all) options.on_progress = nullptr;
  Solution again = solve_within(formulation, found.shortlists, options);
  const double bound = bounds_all ? std::max(best.lower_bound, again.lower_bound) : best.lower_bound;
  if (!bounds_all) again.bound_lines = best.bound_lines;
  if (is_better(again, best)) best = std::move(again);
  best.lower_bound = bound;
}

}  // namespace dtplan
