#include "planner/search/searches.h"

#include <cmath>
#include <utility>

#include "planner/lazy/shortlist_search.h"
#include "planner/strategies/eager.h"
#include "planner/strategies/layout_states.h"

namespace dtplan {
namespace {

using solver::Solution;
using solver::SolveOptions;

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

solver::Choice random_choice(const Formulation& formulation, uint64_t seed) {
  solver::Choice choice;
  for (const Formulation::ChoiceNode& node : formulation.nodes())
    choice.push_back(static_cast<int>(mix(mix(0, seed), choice.size()) % node.states));
  return choice;
}

}  // namespace

ShortlistSolution solve_freely(const Formulation& formulation, const SolveOptions& options) {
  return can_afford_tables(formulation) ? ShortlistSolution{solve_within(formulation, {}, options), {}}
                                        : lazy::search_by_shortlists(formulation, options);
}

Shortlists states_for(const Formulation& formulation, const std::string& strategy, uint64_t seed) {
  if (strategy == "eager") return only(eager_choice(formulation));
  if (strategy == "random") return only(random_choice(formulation, seed));
  return allowed_states(formulation, WeightRoles(formulation.space()),
                        layout_named(strategy, formulation.space().mesh()));
}

std::vector<Shortlists> states_of_layouts(const Formulation& formulation, double memory_limit) {
  const WeightRoles roles(formulation.space());
  const Graph& graph = formulation.space().graph();
  const bool has_updates = !graph.nodes.empty() && graph.nodes.back().phase == Phase::update;
  std::vector<Layout> layouts;
  std::vector<Shortlists> states;
  for (const std::string& name : layout_names()) {
    Layout layout = layout_named(name, formulation.space().mesh());
    if (!has_updates) layout.state_axes = layout.gradient_axes = layout.sharding_axes;
    if (std::ranges::count(layouts, layout) > 0) continue;
    layouts.push_back(layout);
    if (stored_bytes(formulation, roles, layout) <= memory_limit)
      states.push_back(allowed_states(formulation, roles, layout));
  }
  return states;
}

void improve_until_deadline(const Formulation& formulation, bool is_free, SolveOptions options,
                            ShortlistSolution& found) {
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
  if (is_better(again, best)) best = std::move(again);
  best.lower_bound = bound;
}

}  // namespace dtplan
